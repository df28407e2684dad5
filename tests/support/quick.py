"""Wrappers for the fixture `serve`. `wrapper=QUICK` is for tests of what happens after a wait."""

import sys

_THE_COMMAND = """
import runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

SHORT_WAITS = """
from functools import partial
from modelshelf_sidecar import app
from modelshelf_sidecar.service.timing import Timing
from modelshelf_sidecar.shared.backoff import Backoff
from modelshelf_sidecar.sources.retry import Retries

timing = Timing(
    requests=Retries(first_pause=0.002, stall_seconds=1.5),
    failed_verification=Backoff(first=0.05),
    tidy_seconds=0.02,
)
app.serve = partial(app.serve, timing=timing)
"""


def after(*code):
    """A wrapper with which a Python command's process runs that code first."""
    return sys.executable, "-P", "-c", "\n".join([*code, _THE_COMMAND])


QUICK = after(SHORT_WAITS)
