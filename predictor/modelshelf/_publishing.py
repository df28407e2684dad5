"""Publishing, promoting and rolling back. They write to the source, and need no sidecar.

What they need is imported late, since a program that only predicts should not pay for it.
"""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from modelshelf_sidecar.contract.locations import parse_location, parse_path
from modelshelf_sidecar.contract.names import parse_label, parse_version
from modelshelf_sidecar.contract.wire import Published

from ._progress_bar import bar_for

if TYPE_CHECKING:
    from modelshelf_sidecar.tools.publish.stores.base import Store

log = logging.getLogger("modelshelf")

Address = str | os.PathLike[str]


def publish(
    path: Address, model_uri: Address, promote: bool = True, *, loader: str | None = None
) -> int:
    """Uploads a folder or a file as the model's next version, and returns its number.

    With `promote=False` it serves only when it is asked for. Name the `loader` that will open the
    model, if any, so that the files are not held to a built-in format. It is not run.
    """
    return publish_and_report(path, model_uri, promote, loader, log.warning)["version"]


def promote(model_uri: Address, version: int | str, label: str = "latest") -> int:
    """Points a label at a version, or at what another label names. Returns that version."""
    from modelshelf_sidecar.tools.publish import labels

    return labels.promote(_store(model_uri), parse_version(version), parse_label(label))


def rollback(model_uri: Address) -> int:
    """Goes back to the version that served before the latest, and returns its number."""
    from modelshelf_sidecar.tools.publish import labels

    return labels.rollback(_store(model_uri))


def publish_and_report(
    path: Address,
    model_uri: Address,
    promote: bool,
    loader: str | None,
    warn: Callable[[str], None],
) -> Published:
    from modelshelf_sidecar.tools.publish import publisher

    from .runtimes._vet import vet

    files, store = parse_path(path), _store(model_uri)
    with bar_for(str(store.source)) as show:
        check = partial(vet, has_loader=bool(loader))
        return publisher.publish(files, store, promote, check, warn, show)


def _store(model_uri: Address) -> "Store":
    from modelshelf_sidecar.config.settings import one_setting
    from modelshelf_sidecar.tools.publish.stores import open_store

    ready_file = one_setting("ready_file", {}, os.environ)
    return open_store(parse_location(model_uri), ready_file)
