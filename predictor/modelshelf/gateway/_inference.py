"""One call on one model, whichever protocol asked for it."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest

from .._models.host import ModelHandle
from .._protocols.payloads import as_bad_request, without_paths
from .._protocols.tensors import DATATYPES
from ..runtimes._base import Description, Spec
from ..runtimes._tensors import Rows
from ._routes import GatewayRequest

MAX_INSTANCES = 1024


def hold(request: GatewayRequest) -> AbstractAsyncContextManager[ModelHandle]:
    """The model that the request names, loaded for the length of the block."""
    models, timeouts = request.gateway.models, request.gateway.timeouts
    return models.hold(request.name, request.version, timeouts.model, timeouts.sidecar)


async def run(model: ModelHandle, input: Any, in_rows: bool = True) -> Any:
    """`in_rows` says that tensors have a batch's dimension, should they join a larger batch."""
    about = model.description
    if about.kind == "pipeline":
        input = without_paths(about.task, input)
    joins_a_batch = in_rows and about.takes_tensors and about.batching
    try:
        return await model.call(Rows(input) if joins_a_batch else input)
    except Exception as error:
        if mistake := _callers_mistake(about, error):
            raise mistake from None
        raise


async def run_on_each(model: ModelHandle, instances: Any) -> Any:
    """With batching, a loader's function takes a list of items, and each instance is one."""
    about = model.description
    if not about.batching or about.takes_tensors or about.kind == "pipeline":
        return await run(model, instances)
    if len(instances) > MAX_INSTANCES:
        raise BadRequest(f"with batching, send at most {MAX_INSTANCES:,} instances at once")

    async def output_or_error(instance: Any) -> tuple[Any, BaseException | None]:
        try:
            return await run(model, instance), None
        except (Exception, SystemExit) as error:
            return None, error

    # All are waited for, even after an error, since the model is held only until this returns.
    results = await asyncio.gather(*map(output_or_error, instances))
    for _, error in results:
        if error:
            raise error
    return [output for output, _ in results]


def _callers_mistake(about: Description, error: Exception) -> BadRequest | None:
    # In a user's own code, a TypeError is more likely a bug.
    is_wrong_type = isinstance(error, TypeError) and (
        about.takes_tensors or about.kind == "pipeline"
    )
    mistake = BadRequest(str(error)) if is_wrong_type else as_bad_request(error)
    if not (mistake and about.inputs):
        return mistake
    wanted = ", ".join(_described(name, spec) for name, spec in about.inputs.items())
    return BadRequest(f"the model takes {wanted}, and refused this input: {mistake}")


def _described(name: str, spec: Spec) -> str:
    shape = "any shape" if spec.shape is None else f"the shape {list(spec.shape)}"
    return f"{name!r} as {DATATYPES.get(spec.dtype, spec.dtype)} of {shape}"
