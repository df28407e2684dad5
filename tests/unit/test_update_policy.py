"""The rules for updates, by table.

A row has what serves, what the source had at each poll, and what is done after the last one. In
the tables `2` is a version as it was first uploaded, `2b` the same after an overwrite, and `2+`
the same with another file beside the versions. "latest" follows whichever is the latest.
"""

from pathlib import Path

import pytest

from modelshelf import InvalidModel, ModelNotFound
from modelshelf_sidecar.catalog.lookup import Refusal
from modelshelf_sidecar.catalog.revision import Revision
from modelshelf_sidecar.service.updates import policy
from modelshelf_sidecar.sources.base import File
from modelshelf_sidecar.sources.local import LocalSource
from modelshelf_sidecar.store.snapshot import Snapshot

SOURCE = LocalSource(Path("/models/m"))
LATEST = None


def outcome(word):
    if word == "deleted":
        return Refusal(ModelNotFound("not there"))
    if word.startswith("flawed"):
        return Refusal(InvalidModel(word), local_path=f"/models/m/{word[-1]}")
    beside = File("log.txt", 1, "+" * word.count("+"))
    own = File(f"{word[0]}/w", 1, word.rstrip("+"))
    return Revision(SOURCE, int(word[0]), SOURCE, word[0], (own, beside))


def snapshots(serving, local):
    def snapshot(word):
        revision = outcome(word)
        path, folder = (revision.local_path, None) if local else (f"/cache/{word}", Path("/cache"))
        return Snapshot(
            word, revision.key, revision.version, revision.digest, 2, None, path, folder
        )

    made = {word: word and snapshot(word) for word in serving.values()}
    return {version: made[word] for version, word in serving.items()}


def described(steps):
    return {
        step.version: step.action.name.lower()
        + (f" {step.outcome.version}" if step.action is policy.Action.ADOPT else "")
        for step in steps
    }


def polled(serving, polls, local=False):
    serving, seen = snapshots(serving, local), {}
    for source in polls:
        found = {v: outcome(source[v]) for v in policy.versions_to_look_up(serving, seen)}
        steps, seen = policy.after_poll(serving, seen, found), policy.changes(serving, seen, found)
    return described(steps)


ONE, TWO = {LATEST: "1", 1: "1"}, {LATEST: "2", 2: "2"}
NEW = {LATEST: "2", 1: "1", 2: "2"}
GONE = {LATEST: "deleted", 1: "deleted"}

POLLS = {
    "nothing has changed": (ONE, [ONE], {LATEST: "keep", 1: "keep"}),
    "a new version, seen once": (ONE, [NEW], {LATEST: "wait", 1: "keep"}),
    "a new version, seen twice": (ONE, [NEW, NEW], {LATEST: "adopt 2", 1: "keep"}),
    "a version that is still being uploaded": (
        ONE,
        [NEW, {LATEST: "2b", 1: "1", 2: "2b"}],
        {LATEST: "wait", 1: "keep"},
    ),
    "a change that is undone, and then made again": (
        ONE,
        [NEW, ONE | {2: "deleted"}, NEW],
        {LATEST: "wait", 1: "keep"},
    ),
    "versions that come faster than polls": (
        ONE,
        [NEW, {LATEST: "3", 1: "1", 2: "2"}],
        {LATEST: "adopt 2", 1: "keep"},
    ),
    "the same, where the one that was passed has changed": (
        ONE,
        [NEW, {LATEST: "3", 1: "1", 2: "2b"}],
        {LATEST: "wait", 1: "keep"},
    ),
    "a rollback": (TWO, [NEW | {LATEST: "1"}] * 2, {LATEST: "adopt 1", 2: "keep"}),
    "a rollback while a log grows beside the versions": (
        TWO,
        [{LATEST: "1+", 1: "1+", 2: "2+"}, {LATEST: "1++", 1: "1++", 2: "2++"}],
        {LATEST: "adopt 1", 2: "wait"},
    ),
    "a file beside the versions that has stood still": (
        ONE,
        [{LATEST: "1+", 1: "1+"}] * 2,
        {LATEST: "adopt 1", 1: "wait"},
    ),
    "one that has not": (
        ONE,
        [{LATEST: "1+", 1: "1+"}, {LATEST: "1++", 1: "1++"}],
        {LATEST: "wait", 1: "wait"},
    ),
    "an overwritten version that was asked for by number": (
        {1: "1"},
        [{1: "1b"}] * 2,
        {1: "adopt 1"},
    ),
    "a deleted one, seen once": ({1: "1"}, [GONE], {1: "wait"}),
    "a deleted one, seen twice": ({1: "1"}, [GONE, GONE], {1: "withdraw"}),
    "a deleted latest, which serves until the one below is here": (
        TWO,
        [{LATEST: "1", 1: "1", 2: "deleted"}] * 2,
        {LATEST: "adopt 1", 2: "wait"},
    ),
    "a deleted model": (ONE, [GONE, GONE], {LATEST: "wait", 1: "withdraw"}),
    "a flawed upload over a cached copy": (
        ONE,
        [{LATEST: "flawed 1", 1: "flawed 1"}] * 2,
        {LATEST: "wait", 1: "wait"},
    ),
    "a pinned model that is not here yet": ({LATEST: None}, [ONE, ONE], {LATEST: "adopt 1"}),
}
LOCAL_POLLS = {
    "a flawed upload over the very files that serve": (
        ONE,
        [{LATEST: "flawed 1", 1: "flawed 1"}] * 2,
        {LATEST: "wait", 1: "withdraw"},
    ),
    "a flawed upload in another folder": (
        ONE,
        [{LATEST: "flawed 2", 1: "flawed 2"}] * 2,
        {LATEST: "wait", 1: "wait"},
    ),
    "a deleted latest, whose files are gone": (
        TWO,
        [{LATEST: "1", 1: "1", 2: "deleted"}] * 2,
        {LATEST: "adopt 1", 2: "withdraw"},
    ),
}
REFRESHES = {
    "a new version": (ONE, NEW, {LATEST: "adopt 2", 1: "keep"}),
    "an overwritten one below the latest": (
        NEW,
        NEW | {1: "1b"},
        {LATEST: "keep", 1: "adopt 1", 2: "keep"},
    ),
    "a deleted model": (ONE, GONE, {LATEST: "wait", 1: "withdraw"}),
    "a LATEST that names nothing, and a deleted version": (
        ONE,
        {LATEST: "flawed 0", 1: "deleted"},
        {LATEST: "wait", 1: "wait"},
    ),
}


@pytest.mark.parametrize(("serving", "polls", "expected"), POLLS.values(), ids=POLLS)
def test_polls_of_a_cached_model(serving, polls, expected):
    assert polled(serving, polls) == expected


@pytest.mark.parametrize(("serving", "polls", "expected"), LOCAL_POLLS.values(), ids=LOCAL_POLLS)
def test_polls_of_a_local_model(serving, polls, expected):
    assert polled(serving, polls, local=True) == expected


@pytest.mark.parametrize(("serving", "source", "expected"), REFRESHES.values(), ids=REFRESHES)
def test_a_refresh_takes_what_it_sees_at_once(serving, source, expected):
    found = {version: outcome(source[version]) for version in serving}

    assert described(policy.after_refresh(snapshots(serving, local=False), found)) == expected
