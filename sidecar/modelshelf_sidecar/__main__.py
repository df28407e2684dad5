"""An embedded sidecar, as a Predictor starts it.

It reads its flags as JSON on standard input. Its last line of output says that it has started,
or is an error as JSON.
"""

import json
import os
import sys

from .config import load_settings
from .contract.errors import ModelShelfError
from .contract.owner import STARTED
from .contract.wire import problem
from .server import serve

# The other variables are meant for `modelshelf serve`, which may run beside this one.
_VARIABLES = [
    f"MODELSHELF_{key}"
    for key in ("DISK_BUDGET", "NAME_DEPTH", "READY_FILE", "REFRESH_INTERVAL", "POLL_RATE")
]


def main() -> None:
    flags = json.load(sys.stdin)
    environ = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    try:
        serve(load_settings(flags, environ), flags["embedded"], on_start=_let_go_of_output)
    except ModelShelfError as error:
        print(json.dumps(problem(error)))
        sys.exit(1)


def _let_go_of_output() -> None:
    print(STARTED, flush=True)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.dup2(nowhere, sys.stderr.fileno())


if __name__ == "__main__":
    main()
