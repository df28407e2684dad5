"""The answers of the HTTP routes. `/openapi.json` is made from these."""

from typing import Literal, NotRequired, TypedDict

from .errors import ModelShelfError
from .names import Version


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
    source: NotRequired[str]  # a local model's own folder, which a linked version leads out of


class Exported(TypedDict):
    version: int
    revision: str
    path: str
    bytes: int


class Published(TypedDict):
    version: int
    promoted: bool
    files: int
    bytes: int


class Label(TypedDict):
    """The version that serves a label, and the highest one if that is another."""

    version: int
    held_below: int | None


class Evicted(TypedDict):
    evicted: list[int]


class Refreshed(TypedDict):
    """The last three are as in a model's status, and are there only if they have a value."""

    changed: bool
    version: int
    revision: str
    held_below: NotRequired[int]
    held_by: NotRequired[str]
    labels: NotRequired[dict[str, Label]]


class Pinned(TypedDict):
    name: str
    pinned: bool
    changed: bool


class Added(TypedDict):
    name: str
    added: bool
    changed: bool


class Problem(TypedDict):
    code: str
    message: str


class Failure(TypedDict):
    error: Problem


class Checked(TypedDict):
    """Files that agree with a checksum: the user's, in the file `against`, or their store's."""

    against: str
    algorithm: str
    files: list[str]


class Damage(TypedDict):
    name: str
    version: int
    file: str | None
    message: str


class Verified(TypedDict):
    """`unchecked` counts the snapshots whose checksums were out of reach."""

    snapshots: int
    files: int
    unchecked: int
    damaged: list[Damage]


class SnapshotStatus(TypedDict):
    """One revision on this machine. `held_by` has "pin", "process", "sidecar" or lease ids."""

    version: int
    revision: str
    path: str
    bytes: int
    held_by: list[str]
    checking: bool
    checked: NotRequired[list[Checked]]


class FetchStatus(TypedDict):
    version: int
    bytes: int
    fetched: int


class RequestError(TypedDict):
    status: int
    message: str
    at: float


class Traffic(TypedDict):
    """A model's requests at gateways. `failures` are the errors that were not the caller's."""

    requests: int
    errors: int
    failures: int
    recent_seconds: float | None  # a moving average of the requests that found it loaded
    last_error: RequestError | None
    last_failure: RequestError | None


class Serving(TypedDict):
    """What one predictor has for a model. `asked` is the version it wants, null for the latest."""

    id: str
    host: str
    pid: int
    asked: int | None
    version: int | None
    revision: str | None
    loading: bool
    error: str | None
    label: NotRequired[str]
    workers: NotRequired[list[int]]  # the pids of those that have it


State = Literal["cached", "local", "fetching", "failed", "absent"]


class ModelStatus(TypedDict):
    """`versions` were last seen at the source. `format` is null when it is no known one.

    `held_by` says what keeps the latest below `held_below`. `labels` has those in use here.
    """

    name: str
    state: State
    pinned: bool
    latest: int | None
    held_below: int | None
    versions: list[int]
    format: str | None
    bytes: int | None
    snapshots: list[SnapshotStatus]
    fetches: list[FetchStatus]
    predictors: list[Serving]
    last_error: Problem | None
    last_checked: float | None
    served_before: NotRequired[list[int]]  # the last first; only when the source is asked
    traffic: NotRequired[Traffic]
    held_by: NotRequired[str]
    labels: NotRequired[dict[str, Label]]


class ModelPage(TypedDict):
    """Pass `next` as `after` for the following page."""

    models: list[ModelStatus]
    next: str | None
    notice: str | None


class DiskStats(TypedDict):
    budget: int
    used: int
    reserved: int


class MemoryStats(TypedDict):
    budget: int
    used: int


class PredictorStats(TypedDict):
    id: str
    host: str
    pid: int
    memory: MemoryStats
    models: int
    hits: int
    misses: int
    evictions: int


class Stats(TypedDict):
    """Counters run from the sidecar's start. `models` counts those with files on this machine."""

    disk: DiskStats
    hits: int
    memory_hits: int
    misses: int
    evictions: int
    fetches: int
    bytes_fetched: int
    bytes_saved: int
    polls: int
    oldest_check: float | None
    models: int
    leases: int
    pins: int
    refresh_blocked: int
    predictors: list[PredictorStats]


class Setback(TypedDict):
    """Why a predictor failed to load. `revision` is null if the sidecar gave it none."""

    revision: str | None
    code: str


class Served(TypedDict):
    """One name and asked version in a predictor: loaded, being loaded, or failed."""

    name: str
    asked: int | None
    version: int | None
    revision: str | None
    hits: int
    busy: bool
    loading: bool
    error: str | None
    path: NotRequired[str | None]
    setback: NotRequired[Setback | None]
    label: NotRequired[str]  # `asked` is then its version, for a sidecar that knows no labels
    workers: NotRequired[list[int]]


class News(TypedDict):
    """What has happened in a predictor since its last report, besides hits."""

    misses: int
    evictions: int
    load_seconds: list[float]
    wait_seconds: list[float]
    failures: dict[str, int]  # by code: misses whose files did not load, and calls that failed
    reloads: NotRequired[int]  # of models that had been unloaded for room


class Report(TypedDict):
    """A predictor's whole state, the least recently used models first."""

    predictor: PredictorStats
    new_hits: int
    models: list[Served]
    leases: NotRequired[list[str]]  # the timed ones that end when it unloads their models
    news: NotRequired[News]
    traffic: NotRequired[dict[str, Traffic]]  # the totals of those models for which they changed


class Outdated(TypedDict):
    """`revision` is what the sidecar has instead, or null if it would ask the source."""

    name: str
    asked: int | None
    revision: str | None
    label: NotRequired[str]


class ReportAnswer(TypedDict):
    outdated: list[Outdated]


class Probe(TypedDict):
    status: Literal["ok"]


def asked_in(entry: Served | Serving | Outdated) -> Version:
    return entry.get("label") or entry["asked"]


def problem(error: ModelShelfError) -> Problem:
    return {"code": error.code, "message": str(error)}
