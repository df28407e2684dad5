"""`refresh --wait`: waits until every predictor has swapped to what serves now."""

import asyncio

from ...contract.errors import ModelNotReady, error_for
from ...shared.backoff import Clock
from .registry import Predictors, PredictorState
from .reports import Reports

MAX_SWAP_SECONDS = 600
_RECONNECT_SECONDS = 1.0  # how long after our start a predictor may still be unknown
_BYSTANDER_SECONDS = 5.0  # how long one that did not have the model is waited for
_ASK_AGAIN_SECONDS = 0.1


class SwapWaiter:
    def __init__(self, predictors: Predictors, reports: Reports, clock: Clock) -> None:
        self._predictors, self._reports, self._clock = predictors, reports, clock
        self._all_known_at = clock() + _RECONNECT_SECONDS

    async def until_swapped(self, name: str) -> None:
        await asyncio.sleep(self._all_known_at - self._clock())
        began = self._clock()
        await self._collect_reports(name, began)  # These may have been written before the change.
        while behind := await self._collect_reports(name, began) or self._behind(name):
            if self._clock() - began >= MAX_SWAP_SECONDS:
                raise ModelNotReady(
                    f"the predictor {behind[0].label} has not swapped {name!r} within "
                    f"{MAX_SWAP_SECONDS} s: `modelshelf status` shows what each one serves"
                )
            await asyncio.sleep(_ASK_AGAIN_SECONDS)

    async def _collect_reports(self, name: str, began: float) -> list[PredictorState]:
        """Asks for new reports. Returns the predictors with this model that gave none in time."""
        pending = self._predictors.ask_for_reports()
        while True:
            silent, waited = pending.silent(), self._clock() - began
            if waited >= _BYSTANDER_SECONDS:
                silent = [state for state in silent if state.entries(name)]
            if not silent or waited >= MAX_SWAP_SECONDS:
                return silent
            limit = _BYSTANDER_SECONDS if waited < _BYSTANDER_SECONDS else MAX_SWAP_SECONDS
            await self._predictors.wait_for_news(limit - waited)

    def _behind(self, name: str) -> list[PredictorState]:
        """Those that have yet to swap. Raises once only those that cannot are left."""
        reports, entries = self._reports, self._predictors.entries(name)
        behind = [(state, e) for state, e in entries if e["loading"] or reports.is_outdated(e)]
        failures = [(state, failure) for state, e in behind if (failure := reports.failure(e))]
        if failures and len(failures) == len(behind):
            state, failure = failures[0]
            message = f"the predictor {state.label} has not swapped: {failure['message']}"
            raise error_for(failure["code"], message)
        return [state for state, _ in behind]
