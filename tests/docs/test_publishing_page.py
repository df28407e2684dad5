"""docs/publishing.md, line by line. A line's comment is what it must print."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import until
from support.sidecar import OFTEN, environment

PAGE = Path(__file__).parents[2] / "docs/publishing.md"


@pytest.mark.heavy
def test_from_a_training_script_to_a_rollback(bucket, gateway, tmp_path):
    text = PAGE.read_text().replace("s3://bucket/models", bucket.uri)
    [script] = re.findall(r"```python\n(.*?)```", text, re.S)
    (tmp_path / "train.py").write_text(script)
    env = environment({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    lines, port = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines(), 0

    def output(command):
        command = command.replace(":8080", f":{port}")
        return subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)

    for line in lines:
        command, _, expected = line.partition("   # ")
        if command.startswith("modelshelf gateway"):
            port = gateway(*shlex.split(command)[2:], *OFTEN).port
        elif command.startswith("curl"):
            wanted = re.compile(rf'{expected}\n.*\["leaves"\]', re.S)
            until(lambda command=command, wanted=wanted: wanted.search(output(command)), seconds=60)
        else:
            assert output(command) == f"{expected}\n"
    assert len(lines) == 10
