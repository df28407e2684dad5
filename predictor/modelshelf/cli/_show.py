"""Output: tables for people, and JSON for scripts."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.sizes import format_size
from modelshelf_sidecar.contract.wire import ModelStatus, Stats, problem


def answer(arguments: Namespace, data: object, text: str) -> None:
    if arguments.json:
        as_json(data)
    else:
        print(text)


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
    print(_table([heading, *map(_model_row, statuses)]))
    for status in statuses:
        if error := status["last_error"]:
            print(f"\n{status['name']}: {error['message']}")


def stats(figures: Stats) -> str:
    disk, loads = figures["disk"], figures["hits"] + figures["misses"]
    used = f"{format_size(disk['used'])} of {format_size(disk['budget'])}"
    return _table(
        [
            ["disk used", f"{used} ({disk['used'] / disk['budget']:.0%})"],
            ["disk reserved", format_size(disk["reserved"])],
            ["models", f"{figures['models']:,}"],
            [
                "hits",
                f"{figures['hits']:,}" + (f" ({figures['hits'] / loads:.0%})" if loads else ""),
            ],
            ["misses", f"{figures['misses']:,}"],
            ["evictions", f"{figures['evictions']:,}"],
            ["fetches", f"{figures['fetches']:,} ({format_size(figures['bytes_fetched'])})"],
            ["timed leases", f"{figures['leases']:,}"],
            ["pins", f"{figures['pins']:,}"],
            ["refreshes blocked", f"{figures['refresh_blocked']:,}"],
        ]
    )


def _model_row(status: ModelStatus) -> list[str]:
    size, snapshots = status["bytes"], status["snapshots"]
    holders = {holder for snapshot in snapshots for holder in snapshot["held_by"]}
    kinds = {h if h in ("pin", "process", "sidecar") else "lease" for h in holders}
    return [
        status["name"],
        status["state"],
        "-" if status["latest"] is None else str(status["latest"]),
        ",".join(map(str, sorted({snapshot["version"] for snapshot in snapshots}))) or "-",
        "-" if size is None else format_size(size),
        "-" if size is None else status["format"] or "unknown",
        ",".join(sorted(kinds | ({"pin"} if status["pinned"] else set()))) or "-",
    ]


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never wrapped or cut, so that grep and awk work on them."""
    from rich.cells import cell_len, set_cell_size

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)
