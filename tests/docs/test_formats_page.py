"""Every example of docs/formats.md, run as it is written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import write
from support.sidecar import environment

PAGE = (Path(__file__).parents[2] / "docs/formats.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def shows(shown, answer):
    """The page rounds its numbers, and may leave keys out."""
    if isinstance(shown, dict):
        return all(key in answer and shows(value, answer[key]) for key, value in shown.items())
    if isinstance(shown, list):
        return len(shown) == len(answer) and all(map(shows, shown, answer))
    return answer == (pytest.approx(shown, abs=0.006) if isinstance(shown, float) else shown)


@pytest.mark.outside
@pytest.mark.timeout(600)
def test_each_model_is_saved_and_answers_as_shown(gateway, tmp_path):
    subprocess.run(
        [sys.executable, write(tmp_path, {"save.py": "".join(blocks("python"))}) / "save.py"],
        cwd=tmp_path,
        env=environment({}),
        check=True,
    )
    start, *calls = blocks("sh")
    assert start == "modelshelf gateway --models models --trust-code\n"
    served = gateway("--models", tmp_path / "models", "--trust-code")
    pairs = re.findall(r"^(curl .*?)\n# (.*?)$", "".join(calls), re.DOTALL | re.MULTILINE)

    def run(command):
        command = command.replace("localhost:8080", f"--silent 127.0.0.1:{served.port}")
        return json.loads(subprocess.check_output(["bash", "-c", command]))

    assert len(pairs) == PAGE.count("\ncurl ")
    answers = [(json.loads(shown), run(command)) for command, shown in pairs]
    assert not [pair for pair in answers if not shows(*pair)]
