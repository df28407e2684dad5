"""The command that sizes a cache."""

import re
from argparse import Namespace

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.locations import parse_path
from modelshelf_sidecar.contract.sizes import parse_size
from modelshelf_sidecar.tools.simulate.replay import Replayed, budgets_for_curve, replay
from modelshelf_sidecar.tools.simulate.trace import read_trace

from . import _show

MAX_REPLICAS = 10_000
MAX_BUDGETS = 100

_BAR_WIDTH = 40


def simulate(arguments: Namespace) -> None:
    """replay a trace, and show the misses for one disk budget or several"""
    budgets = [budget for text in arguments.disk_budget or () for budget in _budgets(text)]
    if len(budgets) > MAX_BUDGETS:
        raise BadRequest(f"give at most {MAX_BUDGETS} budgets")
    if not 1 <= arguments.replicas <= MAX_REPLICAS:
        raise BadRequest(f"--replicas takes a number from 1 to {MAX_REPLICAS:,}")
    requests = read_trace(parse_path(arguments.trace))
    results = [
        replay(requests, budget, arguments.replicas)
        for budget in budgets or budgets_for_curve(requests)
    ]
    models = len({request.model for request in requests})
    _show.answer(arguments, results[0] if len(budgets) == 1 else results, _curve(results, models))


def _budgets(text: str) -> list[int]:
    if re.search(r"\d,\d{1,3}(?!\d)", text):
        raise BadRequest(
            f"--disk-budget: {text!r:.80} could be one size or several: "
            "write 1.5GB or 1500GB for one, and 10GB,20GB for several"
        )
    sizes = [parse_size(part) for part in text.strip(", ").split(",")]
    if any(size.percent for size in sizes):
        raise BadRequest("--disk-budget: there is no volume to take a share of, so give a size")
    return [size.bytes_of(0) for size in sizes]


def _curve(results: list[Replayed], models: int) -> str:
    results = sorted(results, key=lambda result: result["disk_budget"])
    requests, replicas = results[0]["requests"], results[0]["replicas"]
    most = max(result["misses"] for result in results)
    rows = [["BUDGET", "MISSES", "MISS RATE", "FETCHED", ""]]
    for result in results:
        misses = result["misses"]
        bar = "#" * round(_BAR_WIDTH * misses / most) if len(results) > 1 else ""
        note = f" ({result['too_large']:,} too large to fetch)" if result["too_large"] else ""
        figures = f"{misses:,}", f"{misses / requests:.1%}", _decimal(result["bytes_fetched"])
        rows.append([_decimal(result["disk_budget"]), *figures, bar + note])
    fleet = f", routed by name to {replicas:,} replicas with this budget each" * (replicas > 1)
    return f"{requests:,} requests for {models:,} models{fleet}\n\n{_show.table(rows)}"


def _decimal(size: int) -> str:
    """In the units that traces and price lists use."""
    power = min((len(str(size)) - 1) // 3, 5)
    return f"{size / 1000**power:.4g} {' kMGTP'[power].strip()}B"
