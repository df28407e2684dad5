"""What the benchmarks share: alternating rounds, and results as ratios beside their targets."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = Path(__file__).parent.parent / ".tools" / "results"

_AT_RANDOM = """
local paths = {%s}
request = function() return wrk.format(nil, paths[math.random(#paths)]) end
"""


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def requests_a_second(url, body, headers=(), paths=(), seconds=3):
    """Of POSTs, under wrk. With `paths`, each goes to one of those at random."""
    with tempfile.NamedTemporaryFile("w") as script:
        print(f'wrk.method = "POST"\nwrk.body = {json.dumps(body)}', file=script)
        if paths:
            print(_AT_RANDOM % ", ".join(map(json.dumps, paths)), file=script)
        script.flush()
        command = [os.environ["WRK"], "-t1", "-c32", f"-d{seconds}s", "-s", script.name, url]
        command += (f"-H{name}: {value}" for name, value in dict(headers).items())
        report = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s+(\S+)", report)[1])


def alternate(ways, rounds):
    """Each way's figures. They take turns, so that a change in the machine meets all alike."""
    figures = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name, measure in ways.items():
            figure = measure()
            if number:  # The first round opens connections and warms caches.
                figures[name].append(figure)
    return figures


def spread(figures, unit="s"):
    scale = {"ms": 1e3, "µs": 1e6}.get(unit, 1)
    low, middle, high = (f(figures) * scale for f in (min, statistics.median, max))
    digits = ",.0f" if middle >= 100 else "#.3g"
    return f"{middle:{digits}} {unit} ({low:{digits}} to {high:{digits}})"


class Results:
    """Prints each figure, and keeps the ratios for the chart."""

    def __init__(self, name):
        self._path, self._ratios, self._missed = RESULTS / f"{name}.json", [], False

    def compare(self, what, ours, others, unit="s", **target):
        """Beside the best of the others. The target is `at_most=` or `at_least=`."""
        best = max if "at_least" in target else min
        beside = best(others, key=lambda name: statistics.median(others[name]))
        ratio = statistics.median(ours) / statistics.median(others[beside])
        print(f"\n{what}")
        for name, figures in {"modelshelf": ours, **others}.items():
            print(f"  {name:28} {spread(figures, unit)}")
        met = self.check(f"  ratio to {beside}", ratio, **target)
        self._ratios.append({"what": what, "beside": beside, "ratio": ratio, "met": met, **target})

    def check(self, what, figure, at_most=None, at_least=None):
        met = figure <= at_most if at_least is None else figure >= at_least
        target = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        print(f"{what}: {figure:.3g} (target: {target}){'' if met else '  MISSED'}", flush=True)
        self._missed |= not met
        return met

    def exit(self):
        os.makedirs(RESULTS, exist_ok=True)
        self._path.write_text(json.dumps(self._ratios))
        sys.exit(int(self._missed))
