"""The `modelshelf` command."""

import logging
import os
import signal
import sys

from modelshelf_sidecar.contract import errors

from .._sidecar.encoding import is_ascii_locale
from ._parser import build_parser
from ._show import show_error

__all__: list[str] = []

_EXIT_CODES: dict[type[errors.ModelShelfError], int] = {
    errors.BadRequest: 2,  # as argparse has it
    errors.ModelNotFound: 3,
    errors.ModelInUse: 4,
    errors.InvalidModel: 5,
    errors.UpstreamError: 6,
    errors.CacheFull: 7,
    errors.ModelTooLarge: 7,
    errors.ModelNotReady: 8,
    errors.SidecarUnavailable: 8,
    errors.Forbidden: 9,
}


def main() -> None:
    _restart_in_utf8_mode_if_needed()
    logging.getLogger().addHandler(logging.NullHandler())  # The libraries would log signed URLs.
    arguments = build_parser().parse_args()
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except errors.ModelShelfError as error:
        show_error(error, json_too=getattr(arguments, "json", False))
        sys.exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), 1))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `modelshelf ls | head`
        os._exit(128 + signal.SIGPIPE)


def _restart_in_utf8_mode_if_needed() -> None:
    """Under an ASCII locale, Python could neither open nor print a name in another script."""
    if is_ascii_locale() and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
