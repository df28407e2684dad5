"""Our own figures for an earlier commit and for the working tree, which take turns in one run.

A benchmark takes part through its `one_round`, which sets up what both share and yields a function
from a tree's code to its figures. That starts new processes, so the spread includes their luck.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import cold_load
import hits
import scale
from harness import spread
from support.releases import ROOT, Code, extract
from support.s3 import isolate_environment

BENCHMARKS = {"hits": hits, "scale": scale, "cold_load": cold_load}
# A figure has changed if it moved this much, and this share of all pairs of rounds agree on that.
# With 6 rounds, chance alone gives such a share once in 460 figures, and with 4 once in 70.
MARGIN, SHARE, FEWEST_ROUNDS = 1.03, 0.95, 5


def take_turns(measure, before, now, rounds):
    """The values of each figure: those of before, and those of now."""
    figures = defaultdict(lambda: ([], []))
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):  # Neither is always the first.
            for figure, value in measure((before, now)[side]).items():
                figures[figure][side].append(value)
    return figures


def is_higher(these, those):
    share = statistics.mean(this > that for this, that in product(these, those))
    return share >= SHARE and statistics.median(these) > MARGIN * statistics.median(those)


def verdict(before, now, unit):
    if len(now) < FEWEST_ROUNDS:
        return "from too few rounds to tell"
    up, down = ("better", "WORSE") if unit == "a second" else ("WORSE", "better")
    return up if is_higher(now, before) else down if is_higher(before, now) else "within the noise"


def main():
    parser = argparse.ArgumentParser("scripts/bench --against", description=__doc__.split("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=6)
    given = parser.parse_intermixed_args()
    if unknown := set(given.names) - BENCHMARKS.keys():
        parser.error(f"cannot compare {', '.join(unknown)}: choose from {', '.join(BENCHMARKS)}")
    isolate_environment()
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        before, now = Code(extract(given.commit, folder)), Code(ROOT)
        for name in given.names or BENCHMARKS:
            print(f"\n== {name}: medians of {given.rounds} rounds, with the lowest and highest")
            with (
                tempfile.TemporaryDirectory() as scratch,
                BENCHMARKS[name].one_round(Path(scratch), before) as measure,
            ):
                figures = take_turns(measure, before, now, given.rounds)
            for (what, unit), (earlier, later) in figures.items():
                ratio = statistics.median(later) / statistics.median(earlier)
                verdicts.append(verdict(earlier, later, unit))
                print(f"\n{what}\n  {given.commit:14} {spread(earlier, unit)}")
                print(f"  {'working tree':14} {spread(later, unit)}")
                print(f"  {'ratio':14} {ratio:.2f}, {verdicts[-1]}", flush=True)
    sys.exit(int("WORSE" in verdicts))


if __name__ == "__main__":
    main()
