"""The answers of the HTTP routes. `/openapi.json` is made from these."""

from typing import Literal, TypedDict

from .errors import ModelShelfError


class TimedLease(TypedDict):
    """A hold that ends by itself at `expires`, in seconds since the epoch."""

    id: str
    expires: float


class Loaded(TypedDict):
    """Where a model's files are. `lock` is the file to hold with flock, null for a local model."""

    name: str
    version: int
    revision: str
    path: str
    bytes: int
    local: bool
    hit: bool
    lock: str | None
    lease: TimedLease | None


class Evicted(TypedDict):
    evicted: list[int]


class Refreshed(TypedDict):
    changed: bool
    version: int
    revision: str


class Pinned(TypedDict):
    name: str
    pinned: bool


class Problem(TypedDict):
    code: str
    message: str


class Failure(TypedDict):
    error: Problem


class SnapshotStatus(TypedDict):
    """One revision on this machine. `held_by` has "pin", "process", "sidecar" or lease ids."""

    version: int
    revision: str
    path: str
    bytes: int
    held_by: list[str]


class FetchStatus(TypedDict):
    version: int
    bytes: int
    fetched: int


State = Literal["cached", "local", "fetching", "failed", "absent"]


class ModelStatus(TypedDict):
    """`versions` were last seen at the source. `format` is null when it is no known one."""

    name: str
    state: State
    pinned: bool
    latest: int | None
    versions: list[int]
    format: str | None
    bytes: int | None
    snapshots: list[SnapshotStatus]
    fetches: list[FetchStatus]
    last_error: Problem | None
    last_checked: float | None


class ModelPage(TypedDict):
    """Pass `next` as `after` for the following page."""

    models: list[ModelStatus]
    next: str | None
    notice: str | None


class DiskStats(TypedDict):
    budget: int
    used: int
    reserved: int


class Stats(TypedDict):
    """Counters run from the sidecar's start. `models` counts those with files on this machine."""

    disk: DiskStats
    hits: int
    misses: int
    evictions: int
    fetches: int
    bytes_fetched: int
    models: int
    leases: int
    pins: int
    refresh_blocked: int


class Probe(TypedDict):
    status: Literal["ok"]


def problem(error: ModelShelfError) -> Problem:
    return {"code": error.code, "message": str(error)}
