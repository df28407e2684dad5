"""The command that explains a source."""

import os
from argparse import Namespace
from collections import defaultdict
from functools import partial

from modelshelf_sidecar.catalog.selection import parse_selection
from modelshelf_sidecar.config.settings import one_setting
from modelshelf_sidecar.contract.errors import error_for
from modelshelf_sidecar.contract.locations import parse_location
from modelshelf_sidecar.contract.sizes import format_size
from modelshelf_sidecar.shared.text import counted, first_few, one_line
from modelshelf_sidecar.tools.check.report import Finding, ModelFound, Report

from . import _show


def check(arguments: Namespace) -> None:
    """say what is at a source and what is wrong with it, with no sidecar and no download"""
    # Imported late, for the other commands.
    from modelshelf_sidecar.tools.check.place import diagnose

    from ..runtimes._vet import vet

    setting = partial(one_setting, flags=vars(arguments), environ=os.environ)
    report = diagnose(
        parse_location(arguments.source),
        setting("name_depth") or 1,
        setting("ready_file"),
        parse_selection(arguments.include, arguments.exclude),
        partial(vet, trust_code=bool(setting("trust_code")), has_loader=bool(setting("loader"))),
    )
    _show.answer(arguments, report, "\n\n".join(filter(None, _sections(report))))
    if codes := [found["code"] for found in report["findings"] if found["code"]]:
        error = error_for(codes[0], f"found {counted(len(codes), 'problem')}")
        _show.fail_after_answer(arguments, error)


def _sections(report: Report) -> list[str]:
    address, models = report["address"], report["models"]
    holds = {
        "a repository": f"a repository of {len(models) + report['unexamined']:,} model(s): "
        f"serve it with --models {address}",
        "one model": f"one model: serve it with --model NAME={address}; "
        "--models takes a level higher",
        None: None,
    }
    facts = {
        "address": address,
        "read as": report["read_as"],
        "endpoint": report["endpoint"],
        "proxy": report["proxy"],
        "identity": report["identity"],
        "holds": holds[report["holds"]],
    }
    heading = ["NAME", "LATEST", "VERSIONS", "FORMAT", "SIZE", "FILES"]
    more = f"\n… and {report['unexamined']:,} more: check any of them by its own address"
    return [
        _show.table([[name, one_line(fact)] for name, fact in facts.items() if fact]),
        _show.table([heading, *map(_row, models)]) + more * bool(report["unexamined"])
        if models
        else "",
        "\n".join(_findings(report["findings"])) or "nothing is off",
    ]


def _row(model: ModelFound) -> list[str]:
    numbers = [str(found["version"]) for found in model["versions"]]
    listed = ",".join(numbers if len(numbers) <= 5 else ["…", *numbers[-4:]]) or "-"
    latest = next((v for v in model["versions"] if v["version"] == model["latest"]), None)
    if not (shown := latest or next(reversed(model["versions"]), None)):
        return [model["name"], "-", listed, "-", "-", "-"]
    size = "unknown" if shown["bytes"] is None else format_size(shown["bytes"])
    serves = str(model["latest"]) if latest else "-"
    return [model["name"], serves, listed, shown["format"] or "-", size, f"{shown['files']:,}"]


def _findings(findings: list[Finding]) -> list[str]:
    """What is true of many models is said once."""
    models = defaultdict(list)
    for found in findings:
        models["problem" if found["code"] else "warning", found["message"]].append(found["model"])
    lines = []
    for (kind, message), names in models.items():
        about = f"{first_few(list(map(str, names)))}: " if names[0] else ""
        lines.append(f"{kind}: {about}{one_line(message)}")
    return lines
