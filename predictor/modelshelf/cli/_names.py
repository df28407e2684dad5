"""Reads a command's NAME[:VERSION]. A name may itself have a colon or an @ in it."""

import re
from contextlib import suppress

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotFound
from modelshelf_sidecar.contract.names import is_label, parse_name, parse_version

from .._sidecar import calls
from .._sidecar.transport import Transport


def name_and_version(sidecar: Transport, model: str) -> tuple[str, str | None]:
    """`team:churn` is a model if there is one of that name, and else a label of `team`."""
    name, version = _name_and_number(model)
    labelled = re.fullmatch(r"(.+)[:@]([^:@]+)", name)
    if version is not None or not (labelled and is_label(labelled[2].lower())):
        return name, version
    with suppress(ModelNotFound):
        has_versions = sidecar.run(calls.model(name))["versions"]
        # Through an outage of the source, what is on disk decides.
        if has_versions or not sidecar.run(calls.is_on_disk(labelled[1], labelled[2].lower())):
            return name, None
    return parse_name(labelled[1]), labelled[2]


def name_without_label(sidecar: Transport, model: str) -> str:
    """For a command that covers all of a model's labels, so one may be given."""
    return name_and_version(sidecar, plain_name(model))[0]


def plain_name(model: str) -> str:
    """For a command that takes no version. It asks no sidecar."""
    return only_latest(*_name_and_number(model))


def only_latest(name: str, version: str | None) -> str:
    if parse_version(version) is not None:
        raise BadRequest(f"this command follows the latest version: give just the name {name!r}")
    return name


def _name_and_number(model: str) -> tuple[str, str | None]:
    """A time has colons, and so may a name: the version is the longest tail that is one."""
    if "://" in model:
        raise BadRequest("give a model's name, not an address: the sidecar knows where it lives")
    for colon in (index for index, character in enumerate(model) if character == ":"):
        with suppress(BadRequest):
            if not isinstance(parse_version(version := model[colon + 1 :]), str):
                return parse_name(model[:colon]), version
    return parse_name(model), None
