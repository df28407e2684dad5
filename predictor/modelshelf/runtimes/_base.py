"""What the runtimes give: a model that can be called, and a description of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._protocols.signature import Call, Signature

DEFAULT_BATCH_SIZE = 32
DEFAULT_BATCH_DELAY = 0.005

# Besides these, a request can name only what a format itself marks as a way to call the model.
PREDICTION_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score_samples",
    "transform",
)


class Batching(NamedTuple):
    size: int
    delay: float


@dataclass(frozen=True, slots=True)
class Description:
    """All that a server needs to know to turn a request into a call. It is plain data."""

    version: int
    revision: str
    signature: Signature
    batching: Batching | None


class RuntimeModel(ABC):
    """Called with one input. Other attributes are those of the library's own object, `model`."""

    model: Any
    _signature = Signature()
    _settings = ModelSettings()
    _own_batching: Batching | None = None  # if its format's own files ask for it
    _may_batch = True
    _pretrained: object = None  # what adapters need of it, if it can be their base

    def __call__(self, input: Any) -> Any:
        return self._predict(input, self._signature.call())

    @abstractmethod
    def _predict(self, input: Any, call: Call) -> Any: ...

    def _batch(self, items: list[Any], call: Call) -> Any:
        """One answer for each item."""
        return [self._predict(item, call) for item in items]

    @property
    def _batch_group(self) -> object:
        """Equal for the models whose calls can share a batch."""
        return self

    def _batch_with(self, models: Sequence["RuntimeModel"], items: list[Any], call: Call) -> Any:
        """`_batch`, for items that are each for one of its group's models."""
        return self._batch(items, call)

    @property
    def _usual_call(self) -> Callable[[Any], Any] | None:
        """The quickest way to call it with no method or parameters. None if calls are queued."""
        return self

    @property
    def _exposed(self) -> Any:
        """What `Predictor.use` and `runtimes.load` hand out."""
        return self

    def _configure(self, settings: ModelSettings) -> None:
        """Makes the settings' method and parameters those of a call that names none."""
        try:
            known = self._signature.known(settings.method, settings.declared_parameters)
            usual = self._signature.call(settings.method, known | dict(settings.parameters))
        except BadRequest as error:
            raise InvalidModel(f"{error}; correct its settings") from None
        self._settings, self._signature = settings, replace(self._signature, usual=usual)

    def _batching(self, predictors: Batching | None) -> Batching | None:
        """The model's own settings take the place of the predictor's."""
        if not self._may_batch:
            return None
        size, delay = self._settings.max_batch_size, self._settings.max_batch_delay
        usual = self._own_batching or predictors
        if (size, delay) == (None, None):
            return usual
        usual = usual or Batching(DEFAULT_BATCH_SIZE, DEFAULT_BATCH_DELAY)
        return Batching(size or usual.size, usual.delay if delay is None else delay)

    def __getattr__(self, name: str) -> Any:
        if name == "model":  # It is not set yet, as during a copy.
            raise AttributeError(name)
        return getattr(self.model, name)


def run_batch(models: Sequence[RuntimeModel], items: list[Any], call: Call, name: str) -> list[Any]:
    """One answer for each item, which a loader's function may fail to give."""
    outputs = models[0]._batch_with(models, items, call)
    if isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes | Mapping):
        answers = list(outputs)
        if len(answers) == len(items):
            return answers
        given = f"{len(answers)} answers"
    else:
        given = f"a {type(outputs).__name__}"
    raise InvalidModel(
        f"{name!r} gave {given} for a batch of {len(items)}: with batching, what loader= returns "
        "is called with a list, and must return a list of the same length"
    )
