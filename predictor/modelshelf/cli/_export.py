"""`modelshelf pull SOURCE --to DIR`."""

import os
from argparse import Namespace

from modelshelf_sidecar.catalog.selection import parse_selection
from modelshelf_sidecar.config.settings import one_setting
from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.locations import parse_location, parse_path
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors

from .._progress_bar import bar_for
from . import _show


def export(arguments: Namespace) -> None:
    if arguments.sidecar or arguments.token_file:
        raise BadRequest("--to reads the source itself: leave --sidecar and --token-file out")
    import asyncio  # Both are imported late, for the other commands.

    from modelshelf_sidecar.tools.export import export

    allow_more_descriptors()
    location, destination = parse_location(arguments.model), parse_path(arguments.to)
    selection = parse_selection(arguments.include, arguments.exclude)
    ready_file = one_setting("ready_file", vars(arguments), os.environ)
    with bar_for(str(location)) as show:
        copied = asyncio.run(export(location, destination, ready_file, selection, show))
    _show.answer(arguments, copied, copied["path"])
