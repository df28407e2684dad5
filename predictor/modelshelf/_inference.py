"""One request to one model, whichever server and protocol it came through.

All of this runs where the model is, as a job.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

from modelshelf_sidecar.contract.errors import BadRequest, ModelShelfError

from ._models.jobs import LocalModel, ModelFailed
from ._models.loaded import named
from ._protocols.inputs import model_input
from ._protocols.mistakes import callers_mistake
from ._protocols.outputs import as_json, as_tensors, as_tensors_of_method
from ._protocols.payloads import Instances, NamedTensors, Request, Rows, Table
from ._protocols.signature import Call

log = logging.getLogger("modelshelf")

T = TypeVar("T")

MAX_INSTANCES = 1024

# Those of the Open Inference Protocol, Triton and MLServer, which are not meant for the model.
_PROTOCOLS_PARAMETERS = (
    *("binary_data_output", "content_type", "headers", "priority", "timeout"),
    *("sequence_id", "sequence_start", "sequence_end"),
)


def serving(model: LocalModel, job: Callable[..., T], *arguments: Any) -> T:
    """Runs a server's job. Whatever the model raises, even SystemExit, fails only this request."""
    try:
        return job(model, *arguments)
    except ModelShelfError:
        raise
    except BaseException as error:
        log.exception("%s failed on a request", model)
        failure = ModelFailed(f"{model} failed with {named(error)}")
        failure.kind = type(error).__name__
        raise failure from error


def serving_timed(
    model: LocalModel, job: Callable[..., T], *arguments: Any
) -> tuple[T, float, list[int]]:
    """Also gives the job's `JobStats`. All processes of a machine share the monotonic clock."""
    return serving(model, job, *arguments), model.stats.began, model.stats.batch_sizes


def answer_in_json(model: LocalModel, request: Request) -> Any:
    signature, payload = model.description.signature, request.payload
    call = _call(model, request.method, request.parameters)
    input = model_input(signature, payload)
    is_for_each = model.description.batching and signature.kind in ("other", "handler")
    if isinstance(payload, Instances) and is_for_each:
        return as_json(signature, _run_on_each(model, input, call), None)
    output = run(model, input, call)
    by_rows = isinstance(payload, Instances | Table) and signature.takes_tensors
    return as_json(signature, output, len(payload) if by_rows else None)


def answer_in_tensors(
    model: LocalModel, tensors: NamedTensors, parameters: Mapping[str, Any], asked: Sequence[str]
) -> dict[str, Any]:
    """A request may name methods as outputs, such as predict_proba. Each takes one more call."""
    signature = model.description.signature
    input, parameters = model_input(signature, tensors), _for_the_model(parameters)
    methods = [
        name for name in asked if name in signature.methods and name not in signature.outputs
    ]
    others, answers = [name for name in asked if name not in methods], {}
    runs = [None, *methods] if others or not asked else [*methods]
    for method in runs:
        # A model may change its input, as a scaler with copy=False does.
        own = deepcopy(input) if len(runs) > 1 else input
        output = run(model, own, _call(model, method, parameters))
        if method is None:
            answers = as_tensors(signature, output, others)
        else:
            answers |= as_tensors_of_method(method, output)
    return {name: answers[name] for name in (*asked, *answers)}


def run(model: LocalModel, input: Any, call: Call, in_rows: bool = True) -> Any:
    """`in_rows` says that the input is several rows already, which matters if it joins a batch."""
    about = model.description
    joins_a_batch = in_rows and about.signature.takes_tensors and about.batching
    with _blaming_the_input(model):
        return model.call(Rows(input) if joins_a_batch else input, call)


def _run_on_each(model: LocalModel, instances: list[Any], call: Call) -> list[Any]:
    """With batching, a loader's function takes a list of items, and each instance is one."""
    if len(instances) > MAX_INSTANCES:
        raise BadRequest(f"with batching, send at most {MAX_INSTANCES:,} instances at once")
    with _blaming_the_input(model):
        return model.call_on_each(instances, call)


@contextmanager
def _blaming_the_input(model: LocalModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if mistake := callers_mistake(model.description.signature, error):
            raise mistake from None
        raise


def _call(model: LocalModel, method: object, parameters: object) -> Call:
    signature = model.description.signature
    return signature.call(
        method, signature.without_tags(method, parameters) if parameters else None
    )


def _for_the_model(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """MLServer's clients put a pipeline's parameters under `extra`."""
    given = dict(parameters)
    if isinstance(given.get("extra"), Mapping):
        given |= given.pop("extra")
    return {
        name: value
        for name, value in given.items()
        if name not in _PROTOCOLS_PARAMETERS and not name.startswith("triton_")
    }
