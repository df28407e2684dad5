"""The operator's Pythons for workers, by name."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from .errors import BadRequest

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,63}")


def parse_environment_name(text: str) -> str:
    """Letter case does not matter, and `_` is `-`."""
    if not _NAME.fullmatch(name := text.strip().lower().replace("_", "-")):
        raise BadRequest(
            f"{text!r:.80} is no name of an environment: write one like sklearn-1.4, and no path"
        )
    return name


def parse_environments(given: object, base: Path = Path()) -> dict[str, str]:
    """From a mapping, or from a list of NAME=PYTHON."""
    if isinstance(given, list):
        pairs = [str(entry).partition("=")[::2] for entry in given]
    elif isinstance(given, Mapping):
        pairs = [(str(name), str(python)) for name, python in given.items()]
    else:
        raise BadRequest('environments= takes names with their Pythons: {"old": "env/bin/python"}')
    found: dict[str, str] = {}
    for text, path in pairs:
        if not path.strip():
            raise BadRequest("write NAME=PYTHON, such as old=/envs/old/bin/python")
        name = parse_environment_name(text)
        if found.setdefault(name, python := _python(name, path.strip(), base)) != python:
            raise BadRequest(f"the environment {name} is given twice: keep one")
    return found


def _python(name: str, text: str, base: Path) -> str:
    """A virtual environment's folder will do. Its Python is a link, which must not be resolved."""
    path = (base / os.path.expanduser(text)).absolute()
    candidates = [path / "bin/python", path, *([text] if os.sep not in text else [])]
    if not (python := next(filter(None, map(shutil.which, map(str, candidates))), None)):
        raise BadRequest(f"the environment {name} has no Python at {text}: check the path")
    return os.path.abspath(python)
