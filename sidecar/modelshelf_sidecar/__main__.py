"""An embedded sidecar, as a Predictor starts it.

It reads its flags as JSON on standard input. Its last line of output says that it has started,
or is an error as JSON.
"""

import json
import logging
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

from .app import serve
from .base.logs import write_to_stderr
from .config.settings import load_settings
from .contract.errors import ModelShelfError
from .contract.owner import STARTED
from .contract.wire import problem

# The other variables are meant for `modelshelf serve`, which may run beside this one.
_VARIABLES = [
    f"MODELSHELF_{key}"
    for key in ("DISK_BUDGET", "NAME_DEPTH", "READY_FILE", "REFRESH_INTERVAL", "POLL_RATE")
]


def main() -> None:
    logging.getLogger().addHandler(logging.NullHandler())  # The libraries would log signed URLs.
    flags = json.load(sys.stdin)
    environ = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        # Its socket is private, so a token in the settings is a gateway's own.
        settings = replace(load_settings(flags, environ), token_file=None)
        if is_logging := "log_format" in flags:  # for a gateway
            write_to_stderr(settings.log_format)
        outputs = [sys.stdout] if is_logging else [sys.stdout, sys.stderr]
        serve(settings, flags["embedded"], on_start=lambda: _let_go_of(outputs))
    except ModelShelfError as error:
        print(json.dumps(problem(error)))
        sys.exit(1)


def _let_go_of(outputs: list[TextIO]) -> None:
    with suppress(BrokenPipeError):  # Whoever started it has been interrupted.
        print(STARTED, flush=True)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for output in outputs:
        os.dup2(nowhere, output.fileno())


if __name__ == "__main__":
    main()
