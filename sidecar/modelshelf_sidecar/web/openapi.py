"""The OpenAPI document, made from the routes."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from ..contract.wire import Failure
from .routes import MEDIA_TYPES, ROUTES, Route

Json = dict[str, Any]


def document() -> Json:
    taken = (route.takes(part) for route in ROUTES for part in ("body", "query", "return"))
    types = [kind for kind in dict.fromkeys((Failure, *taken)) if kind not in (None, *MEDIA_TYPES)]
    references, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content: dict[Any, Json] = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(types, references, strict=True)
    }
    for kind, media_type in MEDIA_TYPES.items():
        content[kind] = {media_type.partition(";")[0]: {"schema": {"type": "string"}}}
    paths: dict[str, Json] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "modelshelf sidecar", "version": version("modelshelf")},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, content: dict[Any, Json], schemas: Json) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if query := route.takes("query"):
        fields = schemas[query.__name__]["properties"]
        parameters += [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": content[route.takes("return")]},
            "default": {"description": "The message says what to do.", "content": content[Failure]},
        },
    }
    if body := route.takes("body"):
        required = bool(schemas[body.__name__]["required"])
        operation["requestBody"] = {"required": required, "content": content[body]}
    return operation
