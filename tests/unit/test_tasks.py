"""No task of the sidecar fails in silence."""

import asyncio

import pytest

from modelshelf import ModelNotReady, UpstreamError
from modelshelf_sidecar.base.tasks import Background, SingleFlight, WaitLimit
from modelshelf_sidecar.shared.backoff import Backoff


def test_a_background_task_that_fails_is_logged_and_runs_again(caplog):
    async def main():
        errors, done = [KeyError("first"), OSError("second")], asyncio.Event()

        async def work():
            if errors:
                raise errors.pop(0)
            done.set()

        Background(Backoff(first=0.001)).start("tidying", work)
        await done.wait()

    asyncio.run(main())

    assert [(record.getMessage(), record.exc_info[0]) for record in caplog.records] == [
        ("tidying failed, and runs again in 0.001 s", KeyError),
        ("tidying failed, and runs again in 0.002 s", OSError),
    ]


@pytest.mark.parametrize(
    ("error", "callers_stay", "is_logged"),
    [(KeyError, False, True), (KeyError, True, False), (UpstreamError, False, False)],
)
def test_a_bug_in_shared_work_is_logged_if_no_caller_hears_of_it(
    caplog, error, callers_stay, is_logged
):
    async def main():
        flights, go_on, runs = SingleFlight("a fetch"), asyncio.Event(), []

        async def work():
            runs.append(await go_on.wait())
            raise error

        callers = [asyncio.create_task(flights.join("key", work)) for _ in range(3)]
        await asyncio.sleep(0)
        for caller in callers[callers_stay:]:
            caller.cancel()
        go_on.set()
        first, *_ = await asyncio.gather(*callers, return_exceptions=True)
        await flights.drain()
        assert (runs, isinstance(first, error)) == ([True], callers_stay)

    asyncio.run(main())

    assert [record.getMessage() for record in caplog.records] == ["a fetch failed"] * is_logged


def test_waits_are_capped_and_a_stop_ends_them():
    async def main():
        async def wait():
            async with limit.waiting():
                await asyncio.Event().wait()

        limit = WaitLimit(2)
        waits = [asyncio.create_task(wait()) for _ in range(3)]
        await asyncio.sleep(0)
        await limit.close()
        return await asyncio.gather(*waits, wait(), return_exceptions=True)

    errors = asyncio.run(main())

    assert {type(error) for error in errors} == {ModelNotReady}
    assert ["is stopping" in str(error) for error in errors] == [True, True, False, True]
