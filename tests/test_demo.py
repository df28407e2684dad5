import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_demo_shows_misses_hits_and_evictions():
    shown = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)

    requests = [line.split() for line in shown.splitlines()[3:-3]]
    assert len({(name, score) for name, score, *_ in requests}) == 6
    assert requests[5][2:] == ["miss", "bolt", "acme", "coda", "dune"]
    assert "6 hits, 7 misses, 4 evictions" in shown
