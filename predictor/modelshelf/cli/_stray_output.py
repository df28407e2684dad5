"""Turns whatever libraries and models print into lines of the JSON log.

A process of its own does that. A thread could wait for the GIL behind the very code that is stuck
on a full pipe, and it would not outlast a crash.
"""

import atexit
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

_MAX_LINE_BYTES = 1 << 16
_LAST_LINES_SECONDS = 1


def redirect() -> TextIO:
    """For this process and those that it starts. Returns the standard error as it was."""
    for variable in "HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE":
        os.environ.setdefault(variable, "1")
    original = os.fdopen(os.dup(2), "w", errors="backslashreplace")
    # In a session of its own, so that it is still there for what a Ctrl-C makes others say.
    command = [sys.executable, "-I", "-S", __file__]
    wrapper = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=original, start_new_session=True
    )
    assert wrapper.stdin
    with wrapper.stdin:
        for descriptor in 1, 2:
            os.dup2(wrapper.stdin.fileno(), descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    atexit.register(_wait_for_last_lines, wrapper)
    return original


def _wait_for_last_lines(wrapper: "subprocess.Popen[bytes]") -> None:
    """In a container, all ends with this process."""
    sys.stdout.flush()
    for descriptor in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with suppress(subprocess.TimeoutExpired):
        wrapper.wait(_LAST_LINES_SECONDS)


def _as_json(line: str) -> str:
    """A sidecar's lines are of the log already."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(line), dict) and {"time", "level"} <= parsed.keys():
            return json.dumps(parsed)
    now = datetime.now(UTC).isoformat("T", "milliseconds")
    return json.dumps({"time": now, "level": "info", "message": line, "event": "output"})


def _wrap_lines() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with the last process that writes.
    while read := sys.stdin.buffer.readline(_MAX_LINE_BYTES):
        # Of a progress bar, only its last state is kept.
        if line := read.decode(errors="replace").strip().rpartition("\r")[2]:
            os.write(1, f"{_as_json(line)}\n".encode())


if __name__ == "__main__":
    _wrap_lines()
