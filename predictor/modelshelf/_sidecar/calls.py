"""What the clients do, written once and without I/O: each call yields requests and gets answers."""

import json
import os
import sys
import time
import warnings
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from modelshelf_sidecar.contract.errors import (
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    SidecarUnavailable,
    error_for,
)
from modelshelf_sidecar.contract.locations import parse_location, with_secrets
from modelshelf_sidecar.contract.names import Version, parse_name, parse_version
from modelshelf_sidecar.contract.wire import (
    Added,
    Loaded,
    ModelPage,
    ModelStatus,
    Outdated,
    Pinned,
    Refreshed,
    Report,
    Stats,
    TimedLease,
    Verified,
)
from modelshelf_sidecar.shared.backoff import Backoff

from .._threads.deadline import parse_timeout
from .lease import Lease, take_lease

T = TypeVar("T")

# What a request gets from a sidecar that is down, and from one that is stopping.
SIDECAR_AWAY = (SidecarUnavailable, ModelNotReady)
RECONNECT_BACKOFF = Backoff(first=0.05, longest=0.5)

_LEASE_TRIES = 20
_QUICK_SECONDS = 60.0  # for a call that waits on no source
_MARGIN_SECONDS = 2.0  # for the sidecar to say that a timeout has passed


class Request(NamedTuple):
    method: str
    target: str
    body: bytes | None = None
    timeout: float | None = None


class Response(NamedTuple):
    status: int
    body: bytes


class Pause(NamedTuple):
    seconds: float


# The transport sends each request's response in, or throws SidecarUnavailable in.
Call = Generator[Request | Pause, Any, T]


def locate(
    name: str, version: Version, timeout: float | None = None, is_update: bool = False
) -> Call[Loaded]:
    """Has the sidecar fetch the model, and takes no hold on it."""
    wait = None if timeout is None else timeout + _MARGIN_SECONDS
    target = _model(name, "/load?update=true" if is_update else "/load")
    return _ask("POST", target, wait, version=parse_version(version), timeout=timeout)


def load(
    name: str, version: Version, timeout: float | None, is_update: bool = False
) -> Call[Lease]:
    deadline = None if timeout is None else time.monotonic() + parse_timeout(timeout)
    for _ in range(_LEASE_TRIES):
        if deadline is None:
            answer = yield from locate(name, version, is_update=is_update)
        else:
            answer = yield from _locate_by(deadline, name, version)
        try:
            if lease := take_lease(answer):
                return lease
        except OSError as error:
            remedy = (
                "give the sidecar a --cache-dir that this user may read"
                if isinstance(error, PermissionError)
                else "check the volume, and the limit on open files"
            )
            raise ModelShelfError(
                f"cannot hold {answer['path']}: {error.strerror}; {remedy}"
            ) from None
    raise ModelShelfError(
        f"the sidecar has {name!r} at {answer['path']}, but this process finds nothing there: "
        "mount that volume at the same path here or, if files were deleted, refresh the model"
    )


def _locate_by(deadline: float, name: str, version: Version) -> Call[Loaded]:
    """Asks again until the deadline, so that a sidecar that restarts fails no caller."""
    pause = None
    while True:
        try:
            return (yield from locate(name, version, max(deadline - time.monotonic(), 0)))
        except SIDECAR_AWAY:
            pause = RECONNECT_BACKOFF.after(pause)
            if time.monotonic() + pause >= deadline:
                raise
        yield Pause(pause)


def hold(lock: str, seconds: float) -> Call[TimedLease]:
    return _ask("POST", "/v1/leases", _QUICK_SECONDS, lock=lock, lease_seconds=seconds)


def renew(lease: str, seconds: float) -> Call[TimedLease]:
    return _ask("PUT", f"/v1/leases/{quote(lease)}", _QUICK_SECONDS, lease_seconds=seconds)


def release(lease: str) -> Call[TimedLease]:
    return _ask("DELETE", f"/v1/leases/{quote(lease)}", _QUICK_SECONDS)


def evict(name: str, version: Version) -> Call[list[int]]:
    parse_version(version)
    answer = yield from _ask("POST", _model(name, "/evict"), _QUICK_SECONDS, version=version)
    return list(answer["evicted"])


def refresh(name: str, wait: bool = False) -> Call[Refreshed]:
    # Left out unless it is asked for, since a sidecar of an earlier release would refuse it.
    return _ask("POST", _model(name, "/refresh"), **({"wait": True} if wait else {}))


def verify(name: str | None) -> Call[Verified]:
    return _ask("POST", "/v1/verify", name=name)


def pin(name: str) -> Call[Pinned]:
    return _ask("PUT", _model(name, "/pin"))


def unpin(name: str) -> Call[Pinned]:
    return _ask("DELETE", _model(name, "/pin"), _QUICK_SECONDS)


def add(name: str, uri: str | os.PathLike[str]) -> Call[Added]:
    """A relative path starts here, and not where the sidecar runs."""
    address = with_secrets(parse_location(uri))
    return _ask("PUT", _model(name, "/source"), _QUICK_SECONDS, uri=address)


def remove(name: str) -> Call[Added]:
    return _ask("DELETE", _model(name, "/source"), _QUICK_SECONDS)


def model(name: str, at_source: bool = False) -> Call[ModelStatus]:
    return _ask("GET", _model(name, "?source=true" if at_source else ""))


def is_on_disk(name: str, version: Version) -> Call[bool]:
    """Whether a load would be answered without waiting for the source.

    It reads one entry of the list of models. A load would start a fetch and be counted, and a
    request for the status goes to the source if the name is new to the sidecar.
    """
    just_before = name[:-1] + chr(ord(name[-1]) - 1) + chr(sys.maxunicode)
    query = urlencode({"after": just_before, "limit": 1}, errors="replace")
    page: ModelPage = yield from _ask("GET", f"/v1/models?{query}", _QUICK_SECONDS)
    return any(
        snapshot["version"] == number_of(version, status)
        for status in page["models"]
        if status["name"] == name
        for snapshot in status["snapshots"]
    )


def number_of(version: Version, status: ModelStatus) -> int | None:
    """The version that a label or the latest stands for, as far as the status tells."""
    if isinstance(version, str):
        label = status.get("labels", {}).get(version)
        return label["version"] if label else None
    return status["latest"] if version is None else version


def is_gone(status: ModelStatus) -> bool:
    """Whether the model had been deleted at its source when the sidecar last looked."""
    error = status["last_error"]
    return status["state"] == "absent" and error is not None and error["code"] == ModelNotFound.code


def report(report: Report) -> Call[list[Outdated]]:
    target = f"/v1/predictors/{report['predictor']['id']}"
    answer = yield from _ask("PUT", target, _QUICK_SECONDS, **report)
    return list(answer["outdated"])


def models(everything: bool, brief: bool = False) -> Call[list[ModelStatus]]:
    found: list[ModelStatus] = []
    query = {"all": json.dumps(bool(everything)), "brief": json.dumps(brief)}
    while True:
        wait = None if everything else _QUICK_SECONDS
        page: ModelPage = yield from _ask("GET", f"/v1/models?{urlencode(query)}", wait)
        found += page["models"]
        if page["next"] is None:
            if page["notice"]:
                warnings.warn(page["notice"], stacklevel=4)
            return found
        query["after"] = page["next"]


def get(target: str, wait: float) -> Call[Response]:
    """The answer as it comes, for a gateway to pass on."""
    response: Response = yield Request("GET", target, None, wait)
    return response


def stats() -> Call[Stats]:
    return _ask("GET", "/v1/stats", _QUICK_SECONDS)


def _model(name: str, action: str = "") -> str:
    return f"/v1/models/{quote(parse_name(name), safe='')}{action}"


def _ask(method: str, target: str, wait: float | None = None, /, **body: object) -> Call[Any]:
    data = json.dumps(body).encode() if body else None
    response: Response = yield Request(method, target, data, wait)
    try:
        answer = json.loads(response.body)
        if response.status == 200:
            return answer
        error = error_for(answer["error"]["code"], answer["error"]["message"])
    except (ValueError, LookupError, TypeError):
        error = SidecarUnavailable(
            f"the answer (HTTP {response.status}) is not a modelshelf sidecar's: check the address"
        )
    raise error
