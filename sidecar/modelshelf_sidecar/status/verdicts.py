"""An operator's first questions, answered in words. What cannot be told yet is not called good."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypedDict

from ..shared.text import counted, first_few
from .disk_usage import Entry
from .history import Span

# The share of requests that may be for an evicted model. Past it, the 99th percentile waits for a
# download or a load. The alert for the disk has the same threshold.
TOO_MANY_RETURNS = 0.01
ENOUGH_SECONDS, ENOUGH_REQUESTS = 300, 100  # to call a budget large enough
_SLOWEST = 3


class Verdict(TypedDict):
    tone: Literal["good", "idle", "warning", "problem"]
    text: str


class Tier(NamedTuple):
    """What the disk or the memory has done in the last hour."""

    where: str
    verb: str  # for bringing a model in
    flag: str
    requests: int
    returns: int  # of models that had been evicted for room
    refused: int
    blocked_updates: int


def of_disk(history: list[Span], blocked_updates: int) -> Verdict:
    requests, refetches = _total(history, "hits", "misses"), _total(history, "refetches")
    refused = _total(history, "refused") - _total(history, "refused_memory")
    tier = Tier("on disk", "fetch", "--disk-budget", requests, refetches, refused, blocked_updates)
    return _of_tier(tier, history)


def of_memory(history: list[Span], blocked_updates: int, has_predictors: bool) -> Verdict:
    requests, reloads = _total(history, "memory_hits", "memory_misses"), _total(history, "reloads")
    if not (has_predictors or requests):
        return {
            "tone": "idle",
            "text": "No predictor is connected, so there is no memory to judge.",
        }
    refused = _total(history, "refused_memory")
    tier = Tier("in memory", "load", "--memory-budget", requests, reloads, refused, blocked_updates)
    return _of_tier(tier, history)


def of_all(
    missing_roots: Iterable[str],
    entries: list[Entry],
    disk: Verdict,
    memory: Verdict,
    history: list[Span],
) -> list[Verdict]:
    """Is anything wrong, and what?"""
    found: list[Verdict] = [{"tone": "problem", "text": cause} for cause in missing_roots]
    if troubled := [entry.name for entry in entries if entry.has_problem]:
        has = "has" if len(troubled) == 1 else "have"
        text = f"{counted(len(troubled), 'model')} {has} a problem: {first_few(troubled)}."
        found.append({"tone": "problem", "text": text})
    for name, verdict in ("disk", disk), ("memory", memory):
        if verdict["tone"] in ("warning", "problem"):
            found.append({"tone": verdict["tone"], "text": f"The {name} is too small."})
    if found:
        return found
    if not _total(history, "hits", "misses"):
        unknown = " Those that were asked for are not at the source." * bool(
            _total(history, "failed")
        )
        hint = "Ask for one, with a request or with `modelshelf pull NAME`."
        return [{"tone": "idle", "text": f"No model has been served lately.{unknown} {hint}"}]
    return [{"tone": "good", "text": "Nothing is wrong."}]


def slowest(entries: list[Entry]) -> str | None:
    timed = sorted((entry for entry in entries if entry.seconds), key=lambda e: -e.seconds)
    named = ", ".join(f"{e.name} ({e.seconds * 1000:,.1f} ms)" for e in timed[:_SLOWEST])
    return f"The slowest lately: {named}." if timed else None


def _of_tier(tier: Tier, history: list[Span]) -> Verdict:
    remedy = f"Raise {tier.flag}."
    for count, what in (tier.refused, "request"), (tier.blocked_updates, "update"):
        if count:
            text = f"Too small: {counted(count, what)} found no room {tier.where}. {remedy}"
            return {"tone": "problem", "text": text}
    if not tier.requests:
        return {"tone": "idle", "text": "Too early to tell: there has been no request lately."}
    share = min(tier.returns / tier.requests, 1)
    fact = f"{share:.1%} of requests had to {tier.verb} an evicted model again"
    if share > TOO_MANY_RETURNS:
        return {"tone": "warning", "text": f"Too small: {fact}. {remedy}"}
    seconds = history[-1].end - history[0].start
    if seconds < ENOUGH_SECONDS or tier.requests < ENOUGH_REQUESTS:
        so_far = f"{counted(tier.requests, 'request')} in {seconds:,.0f} s"
        return {"tone": "idle", "text": f"Too early to tell, after {so_far}."}
    return {"tone": "good", "text": f"Large enough: {fact}."}


def _total(history: list[Span], *fields: str) -> int:
    return sum(getattr(span, field) for span in history for field in fields)
