"""What the messages carry, and how errors cross between processes."""

import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.wire import Loaded
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._models.container import Capacity
from .._models.meter import Growth
from .._protocols.signature import Signature

_PROTOCOL = 5  # An environment's Python may be older or newer than ours.


class Ready(NamedTuple):
    capacity: Capacity  # of the device
    modules: list[str]  # those of libraries that it has imported, which later workers can share


class Load(NamedTuple):
    files: Loaded
    settings: ModelSettings
    stamp: str | None  # that of an earlier load, which a local model's files must still have
    base: int | None = None  # the copy in the same worker that an adapter needs


class Opened(NamedTuple):
    signature: Signature
    jobs_at_once: int
    batches: bool
    growth: Growth
    given_size: int | None  # by size_of=
    stamp: str | None
    modules: list[str]


class FilesChanged(ModelShelfError):
    """A local model's files are no longer those of the revision that was to be loaded again."""


def pack(value: Any) -> bytes:
    """cloudpickle is slower, so it is used only for what no import can find, such as a lambda."""
    with suppress(pickle.PicklingError, AttributeError):
        if b"__main__" not in (packed := pickle.dumps(value, _PROTOCOL)):
            return packed
    return bytes(cloudpickle.dumps(value, _PROTOCOL))


unpack = pickle.loads


def pack_error(error: BaseException, who: object) -> bytes:
    """The error itself if it can cross. One such as SystemExit would end its caller's process."""
    with suppress(Exception):
        if isinstance(error, Exception):
            if not isinstance(error, ModelShelfError):
                error.add_note(f"It was raised by {who}, in a worker:\n{_trace(error)}")
            unpack(packed := pack(error))
            return packed
    stand_in = ModelShelfError(
        f"{who} failed with {traceback.format_exception_only(error)[0].strip()}"
    )
    stand_in.add_note(_trace(error))
    return pack(stand_in)


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
