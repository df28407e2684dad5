"""The commands that write to a source. Each prints the version."""

import os
import sys
from argparse import Namespace

from modelshelf_sidecar.config.settings import one_setting
from modelshelf_sidecar.contract.names import parse_label
from modelshelf_sidecar.shared.text import one_line

from .. import _publishing
from . import _show


def publish(arguments: Namespace) -> None:
    """upload a folder or a file as a model's next version, with no sidecar; prints the version"""
    loader = one_setting("loader", vars(arguments), os.environ)
    answer = _publishing.publish_and_report(
        arguments.path, arguments.model, arguments.promote, loader, _warn
    )
    if arguments.promote and not answer["promoted"]:
        _warn("a newer version was promoted meanwhile, and stays the latest")
    _show.answer(arguments, answer, str(answer["version"]))


def promote(arguments: Namespace) -> None:
    """make a version the latest, or point a label at it; prints the version"""
    version = _publishing.promote(arguments.model, arguments.version, arguments.label)
    label = parse_label(arguments.label) or "latest"
    _show.answer(arguments, {"version": version, "label": label}, str(version))


def rollback(arguments: Namespace) -> None:
    """go back to the version that served before the latest; prints the version"""
    version = _publishing.rollback(arguments.model)
    _show.answer(arguments, {"version": version}, str(version))


def _warn(message: str) -> None:
    print(f"warning: {one_line(message)}", file=sys.stderr)
