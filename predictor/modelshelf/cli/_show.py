"""Output: tables for people, and JSON for scripts."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.sizes import format_size
from modelshelf_sidecar.contract.wire import (
    Label,
    ModelStatus,
    PredictorStats,
    Refreshed,
    Serving,
    SnapshotStatus,
    Stats,
    Traffic,
    Verified,
    asked_in,
    problem,
)
from modelshelf_sidecar.shared.text import counted, one_line

from .._sidecar.calls import is_gone, number_of


def answer(arguments: Namespace, data: object, text: str) -> None:
    if arguments.json:
        as_json(data)
    else:
        print(text)


def fail_after_answer(arguments: Namespace, error: ModelShelfError) -> NoReturn:
    """For an answer that has listed problems, so that they set the exit code too."""
    sys.stdout.flush()
    arguments.json = False  # A script is to get one JSON document, not two.
    raise error


def as_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def show_error(error: ModelShelfError, json_too: bool) -> None:
    if json_too:
        as_json({"error": problem(error)})
    print(f"modelshelf: {error}", file=sys.stderr)


def models(statuses: list[ModelStatus], everything: bool) -> None:
    if not statuses:
        hint = "" if everything else " loaded so far; `modelshelf ls --all` asks the source"
        print(f"no models{hint}")
        return
    heading = ["NAME", "STATE", "LATEST", "HERE", "SIZE", "FORMAT", "HELD BY"]
    print(table([heading, *map(_model_row, statuses)]))
    for status in statuses:
        if error := status["last_error"]:
            print(f"\n{status['name']}: {one_line(error['message'])}")
        if hold := _hold(status):
            print(f"\n{status['name']}: {hold}")


def refreshed(name: str, answer: Refreshed) -> str:
    state = "now" if answer["changed"] else "still"
    text = f"{name} is {state} at version {answer['version']} (revision {answer['revision'][:12]})"
    lines = [f"{text}; {hold}" if (hold := _hold(answer)) else text]
    lines += (
        f"{name}:{label} is at {_labelled(at)}" for label, at in answer.get("labels", {}).items()
    )
    return "\n".join(lines)


def failure(name: str, error: ModelShelfError) -> str:
    return f"{name} failed: {one_line(str(error))}"


def stats(figures: Stats) -> str:
    memory_hits = f"{figures['memory_hits']:,}"
    disk, loads = figures["disk"], figures["hits"] + figures["misses"]
    used = f"{format_size(disk['used'])} of {format_size(disk['budget'])}"
    totals = table(
        [
            ["disk used", f"{used} ({disk['used'] / disk['budget']:.0%})"],
            ["disk reserved", format_size(disk["reserved"])],
            ["models", f"{figures['models']:,}"],
            [
                "hits",
                f"{figures['hits']:,}" + (f" ({figures['hits'] / loads:.0%})" if loads else ""),
            ],
            ["hits in memory", memory_hits],
            ["misses", f"{figures['misses']:,}"],
            ["evictions", f"{figures['evictions']:,}"],
            ["fetches", f"{figures['fetches']:,} ({format_size(figures['bytes_fetched'])})"],
            ["saved by sharing", format_size(figures.get("bytes_saved", 0))],
            ["polls", f"{figures.get('polls', 0):,}"],
            ["oldest check", _ago(figures.get("oldest_check"))],
            ["timed leases", f"{figures['leases']:,}"],
            ["pins", f"{figures['pins']:,}"],
            ["refreshes blocked", f"{figures['refresh_blocked']:,}"],
        ]
    )
    heading = ["PREDICTOR", "MEMORY", "MODELS", "HITS", "MISSES", "EVICTIONS"]
    rows = list(map(_predictor_row, figures["predictors"]))
    return f"{totals}\n\n{table([heading, *rows])}" if rows else totals


def status(model: ModelStatus, predictors: list[PredictorStats]) -> str:
    nothing = "none" if model["last_error"] else "not asked for yet"
    latest = nothing if model["latest"] is None else f"version {model['latest']}"
    if hold := _hold(model):
        latest += f"; {hold}"
    state = "gone: it has been deleted at its source" if is_gone(model) else model["state"]
    versions = ", ".join(map(str, model["versions"][-10:])) or "-"
    facts = [["model", model["name"]], ["state", state], ["latest", latest]]
    facts += ([f"label {label}", _labelled(at)] for label, at in model.get("labels", {}).items())
    facts.append(["versions", f"…, {versions}" if len(model["versions"]) > 10 else versions])
    facts.append(["last checked", _ago(model["last_checked"])])
    facts += (["checksums", _checksums(snapshot)] for snapshot in model["snapshots"])
    if traffic := model.get("traffic"):
        facts.append(["requests", _requests(traffic)])
        if refused := traffic["last_error"]:
            said = f"{refused['status']}, {_ago(refused['at'])}: {one_line(refused['message'])}"
            facts.append(["last request error", said])
    if error := model["last_error"]:
        facts.append(["last error", one_line(error["message"])])
    rows = [
        [_predictor_name(entry), _or_dash(entry["version"]), _why(entry, model) + _workers(entry)]
        for entry in model["predictors"]
    ]
    having = {entry["id"] for entry in model["predictors"]}
    rows += [
        [_predictor_name(p), "-", "not in its memory"] for p in predictors if p["id"] not in having
    ]
    served = table([["PREDICTOR", "SERVES", "WHY"], *rows]) if rows else "no predictor is connected"
    return f"{table(facts)}\n\n{served}"


def verified(answer: Verified) -> str:
    lines = [f"{d['name']} version {d['version']}: {d['message']}" for d in answer["damaged"]]
    read = f"read {counted(answer['files'], 'file')} in {counted(answer['snapshots'], 'snapshot')}"
    lines.append(f"{read}: {len(lines) or 'none'} damaged")
    if unchecked := answer["unchecked"]:
        lines.append(f"the checksums of {counted(unchecked, 'snapshot')} were out of reach")
    return "\n".join(map(one_line, lines))


def _requests(traffic: Traffic) -> str:
    seconds = traffic["recent_seconds"]
    lately = "" if seconds is None else f"; lately {seconds * 1000:,.1f} ms each"
    return f"{traffic['requests']:,}, with {counted(traffic['errors'], 'error')}{lately}"


def _workers(entry: Serving) -> str:
    pids = entry.get("workers", [])
    return f"; in the worker{'s' * (len(pids) > 1)} {', '.join(map(str, pids))}" if pids else ""


def _hold(model: ModelStatus | Refreshed) -> str | None:
    if (newer := model.get("held_below")) is None:
        return None
    return one_line(f"{model.get('held_by', 'LATEST')} holds it below version {newer}")


def _labelled(label: Label) -> str:
    hold = f"; that label holds it below version {label['held_below']}"
    return f"version {label['version']}{hold if label['held_below'] else ''}"


def _checksums(snapshot: SnapshotStatus) -> str:
    parts = [
        f"{counted(len(check['files']), 'file')} against {check['against']} ({check['algorithm']})"
        for check in snapshot.get("checked", ())
    ]
    parts += ["the store's are yet to be checked"] if snapshot.get("checking") else []
    return one_line(f"version {snapshot['version']}: {', '.join(parts) or 'none checked'}")


def _why(entry: Serving, model: ModelStatus) -> str:
    if entry["error"]:
        return one_line(entry["error"])
    wanted = number_of(asked := asked_in(entry), model)
    if entry["loading"]:
        return "is loading it" if wanted is None else f"is loading version {wanted}"
    if isinstance(asked, int):
        return "was asked for that version"
    followed = f"the label {asked}" if asked else "the latest"
    return followed if entry["version"] == wanted else f"has yet to take up {followed}"


def _predictor_row(predictor: PredictorStats) -> list[str]:
    memory = predictor["memory"]
    counts = predictor["models"], predictor["hits"], predictor["misses"], predictor["evictions"]
    used = f"{format_size(memory['used'])} of {format_size(memory['budget'])}"
    return [_predictor_name(predictor), used, *(f"{count:,}" for count in counts)]


def _predictor_name(predictor: PredictorStats | Serving) -> str:
    return one_line(f"{predictor['host']}:{predictor['pid']}")


def _ago(moment: float | None) -> str:
    return "-" if moment is None else f"{max(time.time() - moment, 0):,.0f} s ago"


def _or_dash(version: int | None) -> str:
    return "-" if version is None else str(version)


def _model_row(status: ModelStatus) -> list[str]:
    size, snapshots = status["bytes"], status["snapshots"]
    holders = {holder for snapshot in snapshots for holder in snapshot["held_by"]}
    kinds = {h if h in ("pin", "process", "sidecar") else "lease" for h in holders}
    return [
        status["name"],
        "gone" if is_gone(status) else status["state"],
        _or_dash(status["latest"]),
        ",".join(map(str, sorted({snapshot["version"] for snapshot in snapshots}))) or "-",
        "-" if size is None else format_size(size),
        "-" if size is None else status["format"] or "unknown",
        ",".join(sorted(kinds | ({"pin"} if status["pinned"] else set()))) or "-",
    ]


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never wrapped or cut, so that grep and awk work on them."""
    from rich.cells import cell_len, set_cell_size

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)
