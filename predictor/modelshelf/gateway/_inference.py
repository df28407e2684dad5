"""One call on one model, whichever protocol asked for it."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest

from .._models.cache import Resident
from .._protocols.payloads import blame
from .._protocols.tensors import DATATYPES
from .._threads.deadline import Deadline
from ..predictor import Predictor
from ..runtimes._base import Model, Spec
from ..runtimes._tables import TableModel
from ..runtimes._tensors import Rows, TensorModel
from ._routes import Call

MAX_INSTANCES = 1024
WAIT_SECONDS = 60  # for the model and for a turn on it; the load goes on after that


class Held:
    """A loaded model, for the length of a request."""

    def __init__(self, predictor: Predictor, resident: Resident, deadline: Deadline) -> None:
        self._predictor, self._resident, self._deadline = predictor, resident, deadline
        self.version = resident.lease.version
        is_ours = isinstance(self.model, Model)
        self.inputs: Mapping[str, Spec] = self.model._inputs if is_ours else {}
        self.outputs: Mapping[str, Spec] = self.model._outputs if is_ours else {}
        self.takes_bodies = is_ours and self.model._takes_bodies
        self.takes_tensors = isinstance(self.model, TensorModel)
        self.takes_a_table = isinstance(self.model, TableModel)

    @property
    def model(self) -> Any:
        """Not kept, since this outlasts the hold and would keep the model's memory."""
        return self._resident.model

    async def run(self, input: Any, in_rows: bool = True) -> Any:
        """`in_rows` says that tensors have a batch's dimension, should they join a larger one."""
        if _is_pipeline(self.model):
            from ..runtimes._transformers import from_a_stranger

            input = from_a_stranger(self.model, input)
        is_joined = in_rows and self.takes_tensors and self._resident.batching
        item = Rows(input) if is_joined else input
        try:
            return await self._predictor._acall(self._resident, item, WAIT_SECONDS, self._deadline)
        except Exception as error:
            if mistake := self._mistake(error):
                raise mistake from None
            raise

    async def run_on_each(self, instances: Any) -> Any:
        """With batching, a loader's function takes a list of items, and each instance is one."""
        if not self._resident.batching or self.takes_tensors or _is_pipeline(self.model):
            return await self.run(instances)
        if len(instances) > MAX_INSTANCES:
            raise BadRequest(f"with batching, send at most {MAX_INSTANCES:,} instances at once")
        # All are waited for, since the model is held only until this returns.
        outputs = await asyncio.gather(*map(self._outcome, instances))
        for _, error in outputs:
            if error:
                raise error
        return [output for output, _ in outputs]

    async def _outcome(self, instance: Any) -> tuple[Any, BaseException | None]:
        try:
            return await self.run(instance), None
        except (Exception, SystemExit) as error:
            return None, error

    def _mistake(self, error: Exception) -> BadRequest | None:
        is_of_types = isinstance(error, TypeError) and (
            self.takes_tensors or _is_pipeline(self.model)
        )
        if not (mistake := BadRequest(str(error)) if is_of_types else blame(error)):
            return None
        if not self.inputs:
            return mistake
        wanted = ", ".join(_described(name, spec) for name, spec in self.inputs.items())
        return BadRequest(f"the model takes {wanted}, and refused this input: {mistake}")


@asynccontextmanager
async def holding(call: Call) -> AsyncIterator[Held]:
    predictor, deadline = call.gateway.predictor, Deadline(call.name, WAIT_SECONDS)
    async with predictor._holding(call.name, call.version, deadline) as resident:
        yield Held(predictor, resident, deadline)


def _described(name: str, spec: Spec) -> str:
    shape = "any shape" if spec.shape is None else f"the shape {list(spec.shape)}"
    return f"{name!r} as {DATATYPES.get(spec.dtype, spec.dtype)} of {shape}"


def _is_pipeline(model: Any) -> bool:
    pipelines = sys.modules.get("transformers.pipelines.base")
    return isinstance(model, getattr(pipelines, "Pipeline", ()))
