"""The YAML file of settings, read as texts that the flags could have given too."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..base.logs import log
from ..contract.errors import BadRequest

MAX_CONFIG_BYTES = 16 << 20

_ENTRY_KEYS = ("uri", "include", "exclude")
_ENTRY_ADVICE = "a model takes the keys uri, include and exclude"

Entry = dict[str, Any]  # a named model in its long form: name, uri, include and exclude
Text = str | list[str] | list[str | Entry]
Keys = Mapping[str, bool]  # and whether each may be repeated


def read_file(path: Path, keys: Keys) -> dict[str, Text]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise BadRequest(f"it is over {MAX_CONFIG_BYTES >> 20} MiB: is it the right file?")
        # Nodes, not values: YAML would turn the names `007` and `no` into 7 and False.
        return _settings_in(yaml.compose(content, yaml.SafeLoader), keys)
    except OSError as error:
        raise BadRequest(f"cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = "; put a pattern that starts with * in quotes" * (
            "alias" in str(error.context or error.problem)
        )
        raise BadRequest(
            f"{path}: line {line} is not valid YAML: {error.problem}{advice}"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise BadRequest(f"{path} is not YAML text of plain settings: save it as UTF-8") from None
    except BadRequest as error:
        raise BadRequest(f"{path}: {error}") from None


def _settings_in(document: yaml.Node | None, keys: Keys) -> dict[str, Text]:
    if document is None or _is_null(document):
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise BadRequest("it must hold lines of `key: value`, such as `disk_budget: 20GiB`")
    settings: dict[str, Text] = {}
    for key_node, node in document.value:
        key = re.sub(r"[- ]", "_", _scalar(key_node).strip().lower())
        if key not in keys:
            close = difflib.get_close_matches(key, keys, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"
            if key in _ENTRY_KEYS:
                advice = "it belongs under one model's name in `model`"
            raise BadRequest(f"{_line(key_node)}: there is no setting {key!r:.40}; {advice}")
        if key in settings:
            raise BadRequest(f"{_line(key_node)}: {key} is set twice: keep one")
        if _is_null(node):
            log.warning("the config file's %s has no value, so it counts as not set", key)
        else:
            settings[key] = _text(key, node, keys[key])
    return settings


def _text(key: str, node: yaml.Node, is_repeated: bool) -> Text:
    if key == "model" and isinstance(node, yaml.MappingNode):
        return [_entry(name, value) for name, value in node.value]
    if key == "environment" and isinstance(node, yaml.MappingNode):
        return [f"{_scalar(name)}={_scalar(python)}" for name, python in node.value]
    if is_repeated and isinstance(node, yaml.SequenceNode):
        return [_scalar(item) for item in node.value if not _is_null(item)]
    if key == "models" and not isinstance(node, yaml.ScalarNode):
        raise BadRequest(f"{_line(node)}: models is one address; put named models under `model`")
    return _scalar(node)


def _entry(name: yaml.Node, node: yaml.Node) -> str | Entry:
    if not isinstance(node, yaml.MappingNode):
        return f"{_scalar(name)}={_scalar(node)}"
    entry: Entry = {"name": _scalar(name)}
    for key_node, value in node.value:
        if (key := _scalar(key_node).strip().lower()) in entry.keys() - {"name"}:
            raise BadRequest(f"{_line(key_node)}: {key} is set twice: keep one")
        if key not in _ENTRY_KEYS:
            raise BadRequest(f"{_line(key_node)}: {_ENTRY_ADVICE}, not {key!r:.40}")
        is_list = key != "uri" and isinstance(value, yaml.SequenceNode)
        entry[key] = [_scalar(i) for i in (value.value if is_list else [value]) if not _is_null(i)]
    return entry | {"uri": "".join(entry.get("uri", ()))}


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise BadRequest(f"{_line(node)}: write one value here, not a list or a mapping")
    return str(node.value)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
