"""What a loaded model takes and gives. It is plain data, so it needs no ML library."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from modelshelf_sidecar.contract.errors import BadRequest

# What a model takes: named tensors, the rows of a table, texts, image or sound files, a request
# as a TorchServe handler does, or something that only its author knows.
Kind = Literal["tensors", "table", "texts", "images", "sounds", "handler", "other"]

DEFAULT_SIGNATURE = "serving_default"  # TensorFlow Serving's clients name it to any model.


class Spec(NamedTuple):
    """The type and shape of one tensor or column."""

    dtype: Any  # NumPy's
    shape: tuple[int, ...] | None  # -1 for a length that can vary
    as_bytes: bool = False  # Its texts are to be encoded.
    is_required: bool = True

    @classmethod
    def of(cls, dtype: Any, lengths: Iterable[object] | None, as_bytes: bool = False) -> "Spec":
        """Libraries write a length that can vary as None, a name or a symbol."""
        fixed = None if lengths is None else tuple(n if type(n) is int else -1 for n in lengths)
        return cls(dtype, fixed, as_bytes)


class Method(NamedTuple):
    parameters: frozenset[str] | None = frozenset()  # None if it takes any
    output: Spec | None = None


class Call(NamedTuple):
    """What to run, once the signature has checked it."""

    method: str | None = None  # None is the model's plain call.
    parameters: Mapping[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Signature:
    kind: Kind = "other"
    inputs: Mapping[str, Spec] = field(default_factory=dict)  # empty if nothing names them
    outputs: Mapping[str, Spec] = field(default_factory=dict)  # of the usual call
    # Only these can be called, whatever other attributes the model has.
    methods: Mapping[str | None, Method] = field(default_factory=lambda: {None: Method()})
    # The method and parameters of a call that names none, from the model's settings.
    usual: Call = Call()  # noqa: RUF009 (frozen)
    columns: tuple[str, ...] = ()  # those of its one tensor, if its settings name them
    names_outputs: bool = False  # A lone output has the name in `outputs`, and not `output-0`.
    takes_dict: bool = False  # Even a lone tensor must keep its name.
    # A request's unknown parameters are dropped as the client's own tags, and not refused.
    allows_tags: bool = True
    never_tags: frozenset[str] = frozenset()  # Its library has these, so they are still refused.

    @property
    def takes_tensors(self) -> bool:
        return self.kind in ("tensors", "table")

    @property
    def is_pipeline(self) -> bool:
        return self.kind in ("texts", "images", "sounds")

    @property
    def required(self) -> list[str]:
        return [name for name, spec in self.inputs.items() if spec.is_required]

    @property
    def method_names(self) -> list[str]:
        return [name for name in self.methods if name]

    @property
    def offered(self) -> dict[str, Spec]:
        """The outputs that a request can ask for: those of the usual call, and the methods."""
        usual = self.methods[self.usual.method].output
        methods = {name: m.output for name, m in self.methods.items() if name and m.output}
        return {**(self.outputs or ({"output-0": usual} if usual else {})), **methods}

    def call(self, method: object = None, parameters: object = None) -> Call:
        """Fills in the model's defaults, and refuses what it does not know."""
        if method is None and parameters is None and not self.usual.parameters:
            return self.usual
        name = self._method(method)
        given, known = _mapping(parameters), self.methods[name].parameters
        if unknown := [key for key in given if not _is_among(key, known)]:
            raise BadRequest(
                f"the model has no parameter {unknown[0]!r:.80}: "
                f"it takes {', '.join(sorted(known or ())) or 'none'}"
            )
        # A copy, since a library may change a list or a dict that it is given.
        return Call(name, deepcopy(self.known(name, self.usual.parameters)) | given)

    def known(self, method: object, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the parameters that the method takes."""
        names = self.methods[self._method(method)].parameters
        return {name: value for name, value in parameters.items() if _is_among(name, names)}

    def without_tags(self, method: object, parameters: object) -> dict[str, Any]:
        """Clients use a request's parameters for tags of their own too, such as a trace's id."""
        if not self.allows_tags:
            return _mapping(parameters)
        known = self.methods[self._method(method)].parameters
        given = parameters if isinstance(parameters, Mapping) or known else {}
        meant = known if known is None else known | self.never_tags
        return {key: value for key, value in _mapping(given).items() if _is_among(key, meant)}

    def _method(self, name: object) -> str | None:
        if isinstance(name, str) and name in self.methods:
            return name
        if name in (None, DEFAULT_SIGNATURE):
            return self.usual.method
        raise BadRequest(
            f"the model has no method {name!r:.80}: "
            f"it has {', '.join(self.method_names) or 'none to choose from'}"
        )


def _mapping(parameters: object) -> dict[str, Any]:
    if not isinstance(parameters, Mapping | None):
        raise BadRequest('parameters must be names with their values, such as {"top_k": 2}')
    return dict(parameters or {})


def _is_among(name: str, known: frozenset[str] | None) -> bool:
    return known is None or name in known
