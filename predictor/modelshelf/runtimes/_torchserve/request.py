"""One request, as TorchServe hands it to a handler."""

from typing import Any

from ..._protocols.http import HttpRequest
from .settings import content_type


class _Fields(dict[str, Any]):
    """A lone field can be read as `body` too, whatever its name."""

    lone: tuple[Any, ...] = ()

    def __missing__(self, name: str) -> Any:
        if name == "body" and self.lone:
            return self.lone[0]
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name == "body" and bool(self.lone))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _Headers(dict[str, Any]):
    """Handlers ask for a header in any letter case."""

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, super().get(str(name).lower(), default))


def request_of(input: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its fields, and its headers, among which each field has an entry with its type."""
    if not isinstance(input, HttpRequest):
        kind = content_type(input)
        return {"body": input}, _Headers({"body": {"content-type": kind}, "content-type": kind})
    sent = input.query_fields() | input.fields(of_any_name=True)
    fields = _Fields({name: field.for_handler() for name, field in sent.items()})
    types = {name: {"content-type": field.content_type} for name, field in sent.items()}
    if "body" not in fields and len(plain := input.fields()) == 1:
        fields.lone = (next(iter(plain.values())).for_handler(),)
        types["body"] = {"content-type": content_type(fields.lone[0])}
    return fields, _Headers(types | dict(input.headers))
