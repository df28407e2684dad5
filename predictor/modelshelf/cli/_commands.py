"""What each command does. Its docstring is its help."""

import sys
import warnings
from argparse import Namespace

from modelshelf_sidecar.config.options import OPTIONS, split_named
from modelshelf_sidecar.config.settings import Settings, checked, read_and_start_log
from modelshelf_sidecar.contract.addresses import read_token
from modelshelf_sidecar.contract.errors import BadRequest, ChecksumMismatch
from modelshelf_sidecar.contract.locations import parse_path
from modelshelf_sidecar.contract.names import parse_name, parse_version

from .._sidecar import calls
from .._sidecar.transport import Transport
from . import _show
from ._export import export
from ._names import name_and_version, name_without_label, only_latest, plain_name
from ._progress import progress_bar
from ._refresh_all import refresh_all


def serve(arguments: Namespace) -> None:
    """run the sidecar"""
    settings = checked(Settings(**read_and_start_log(vars(arguments), OPTIONS)))
    from modelshelf_sidecar import app  # Imported late: no other command needs aiohttp.

    app.serve(settings)


def pull(arguments: Namespace) -> None:
    """fetch a model into the cache, or with --to copy one from its source; prints its path"""
    if arguments.to is not None:
        export(arguments)
        return
    if arguments.include or arguments.exclude or arguments.ready_file:
        raise BadRequest(
            "--include, --exclude and --ready-file go with --to: a sidecar has its own"
        )
    name, version = name_and_version(sidecar := _sidecar(arguments), arguments.model)
    with progress_bar(sidecar, name, parse_version(version)):
        loaded = sidecar.run(calls.locate(name, version))
    _show.answer(arguments, loaded, loaded["path"])


def ls(arguments: Namespace) -> None:
    """list models"""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notices:
        models = _sidecar(arguments).run(calls.models(arguments.all))
    if arguments.json:
        _show.as_json({"models": models})
    elif models or not notices:
        _show.models(models, arguments.all)
    for notice in notices:
        print(f"modelshelf: {notice.message}", file=sys.stderr)


def stats(arguments: Namespace) -> None:
    """show the disk's use and the counters"""
    answer = _sidecar(arguments).run(calls.stats())
    _show.answer(arguments, answer, _show.stats(answer))


def status(arguments: Namespace) -> None:
    """show the version wanted, the one that each predictor serves, and why they differ"""
    sidecar = _sidecar(arguments)
    model = sidecar.run(calls.model(name_without_label(sidecar, arguments.model)))
    predictors = [] if arguments.json else sidecar.run(calls.stats())["predictors"]
    _show.answer(arguments, model, _show.status(model, predictors))


def evict(arguments: Namespace) -> None:
    """remove a model from the cache; a local one is only forgotten"""
    name, version = name_and_version(sidecar := _sidecar(arguments), arguments.model)
    evicted = sidecar.run(calls.evict(name, version))
    done = f"evicted {name} version {', '.join(map(str, evicted))}"
    nothing = f"nothing to evict: {arguments.model} is not in the cache"
    _show.answer(arguments, {"evicted": evicted}, done if evicted else nothing)


def refresh(arguments: Namespace) -> None:
    """ask the source now, and fetch what has changed"""
    sidecar = _sidecar(arguments)
    if arguments.all:
        refresh_all(sidecar, arguments)
        return
    with progress_bar(sidecar, name := name_without_label(sidecar, arguments.model)):
        answer = sidecar.run(calls.refresh(name, arguments.wait))
    _show.answer(arguments, answer, _show.refreshed(name, answer))


def verify(arguments: Namespace) -> None:
    """read the cached files, and withdraw what is damaged so that the next load heals it"""
    name = None if arguments.model is None else plain_name(arguments.model)
    answer = _sidecar(arguments).run(calls.verify(name))
    _show.answer(arguments, answer, _show.verified(answer))
    if answer["damaged"]:
        error = ChecksumMismatch(
            "what is damaged serves no more: the next load heals a cached model, "
            "and a local one is yours to mend"
        )
        _show.fail_after_answer(arguments, error)


def pin(arguments: Namespace) -> None:
    """keep a model's latest on disk"""
    name = only_latest(*name_and_version(sidecar := _sidecar(arguments), arguments.model))
    with progress_bar(sidecar, name):
        answer = sidecar.run(calls.pin(name))
    _show.answer(arguments, answer, f"pinned {name}")


def unpin(arguments: Namespace) -> None:
    """let a model be evicted again"""
    name = plain_name(arguments.model)
    answer = _sidecar(arguments).run(calls.unpin(name))
    _show.answer(
        arguments, answer, f"unpinned {name}" if answer["changed"] else f"{name} had no pin"
    )


def add(arguments: Namespace) -> None:
    """serve one more model, from an address under one of the sidecar's --allow-source prefixes"""
    name, uri = split_named(arguments.model)
    answer = _sidecar(arguments).run(calls.add(name, uri))
    _show.answer(
        arguments, answer, f"added {name}" if answer["changed"] else f"{name} is as it was"
    )


def remove(arguments: Namespace) -> None:
    """stop serving a model that was added"""
    answer = _sidecar(arguments).run(calls.remove(name := parse_name(arguments.model)))
    nothing = f"nothing to remove: {name} was not added"
    _show.answer(arguments, answer, f"removed {name}" if answer["changed"] else nothing)


def _sidecar(arguments: Namespace) -> Transport:
    token = read_token(parse_path(arguments.token_file)) if arguments.token_file else None
    return Transport(arguments.sidecar, token)
