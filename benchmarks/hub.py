"""A cold load from the Hub, beside snapshot_download of the same files. Needs huggingface.co."""

import os
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from cold_load import settle
from harness import Results, alternate, seconds
from support.sidecar import Sidecar

REPOS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"]
ROUNDS = 5


def race(repo, scratch, results):
    sidecar = Sidecar(("--model", f"m=hf://{repo}"), Path(scratch, "cache")).start()
    try:
        folder = sidecar.path("m")
        files = {
            str(f.relative_to(folder)): f.stat().st_size for f in folder.rglob("*") if f.is_file()
        }

        def ours():
            sidecar.client.evict("m")
            sidecar.restart()  # so that it remembers no listing, redirect or connection
            settle()
            return seconds(lambda: sidecar.client.load("m").close())

        def theirs():
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                settle()
                return seconds(
                    lambda: snapshot_download(repo, allow_patterns=[*files], cache_dir=cache)
                )

        figures = alternate({"ours": ours, "snapshot_download": theirs}, ROUNDS)
        what = f"{sum(files.values()) >> 20} MiB in {len(files)} files from the Hub"
        results.compare(what, figures.pop("ours"), figures, at_most=1)
    finally:
        sidecar.stop()


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    disable_progress_bars()
    results = Results("hub")
    for repo in REPOS:
        with tempfile.TemporaryDirectory() as scratch:
            race(repo, scratch, results)
    results.exit()
