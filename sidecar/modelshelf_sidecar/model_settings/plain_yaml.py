"""YAML whose values are those of JSON, so that an example is what a request would be."""

import re
from typing import Any, ClassVar

import yaml

from ..contract.errors import InvalidModel
from .files import ModelFiles

MAX_VALUES = 5_000_000  # A few lines of aliases can stand for billions.

_PLAIN_VALUES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    """PyYAML would make False of the country NO, 668 of the postcode 01234, and text of 1e-3."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"))
            for kind, pattern in _PLAIN_VALUES.items()
        ]
    }

    def construct_document(self, node: yaml.Node) -> Any:
        if _count_values(node, {}) > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it has over {MAX_VALUES:,} values")
        return super().construct_document(node)


def read_yaml(files: ModelFiles, path: str) -> dict[str, Any]:
    try:
        document = yaml.load(files.read(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise InvalidModel(f"{line}its {path} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InvalidModel(f"its {path} is not plain YAML text: save it as UTF-8") from None
    if not isinstance(document, dict | None):
        raise InvalidModel(f"its {path} must hold lines of `key: value`, with a space after the :")
    return document or {}


def _count_values(node: yaml.Node, counted: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in counted:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [value for _, value in node.value]
        counted[id(node)] = sum(_count_values(child, counted) for child in children)
    return counted[id(node)]


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if (name := str(key.value)) in seen:
            problem = f"{name!r:.40} is set twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(name)
