"""`modelshelf refresh --all`."""

from argparse import Namespace

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.wire import Refreshed, problem

from .._sidecar import calls
from .._sidecar.transport import Transport
from . import _show

_AT_ONCE = 16


def refresh_all(sidecar: Transport, arguments: Namespace) -> None:
    """One model's failure stops no other's refresh, and sets the exit code at the end."""
    from concurrent.futures import ThreadPoolExecutor  # Imported late, for the other commands.

    def refresh(name: str) -> Refreshed | ModelShelfError:
        try:
            return sidecar.run(calls.refresh(name, arguments.wait))
        except ModelShelfError as error:
            return error

    names = [m["name"] for m in sidecar.run(calls.models(False)) if m["snapshots"] or m["pinned"]]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        outcomes = dict(zip(names, threads.map(refresh, names), strict=True))
    done = {name: o for name, o in outcomes.items() if not isinstance(o, ModelShelfError)}
    failed = {name: o for name, o in outcomes.items() if isinstance(o, ModelShelfError)}
    lines = [_show.refreshed(name, answer) for name, answer in done.items()]
    lines += (_show.failure(name, error) for name, error in failed.items())
    answer = {"refreshed": done, "failed": {name: problem(e) for name, e in failed.items()}}
    _show.answer(arguments, answer, "\n".join(lines) or "no model is on this machine")
    if failed:
        kind = type(next(iter(failed.values())))
        error = kind(f"{len(failed):,} of {len(names):,} models could not be refreshed")
        _show.fail_after_answer(arguments, error)
