"""One revision as Triton wants it: a config.pbtxt, and one folder with a plain number."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from modelshelf_sidecar import formats
from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.contract.names import version_number
from modelshelf_sidecar.shared import textproto

from .._sidecar.lease import Lease
from ..runtimes._mirror import Mirror

CONFIG = "config.pbtxt"


class Layout(NamedTuple):
    top: Path | None  # what has the files beside the version
    version: Path  # a folder, or the model's one file

    @classmethod
    def of(cls, lease: Lease) -> "Layout":
        path = lease.path
        if path.is_file():
            return cls(None, path)
        numbered = {
            n: f for f in path.iterdir() if (n := version_number(f.name)) is not None and f.is_dir()
        }
        if numbered and (path / CONFIG).exists():  # as SageMaker packs it
            return cls(path, numbered[max(numbered)])
        return cls(path.parent if version_number(path.name) == lease.version else path, path)

    def config(self) -> textproto.Message:
        """One in the version's folder comes first, since a rollback restores that."""
        for file in (folder / CONFIG for folder in (self.version, self.top) if folder):
            if file.is_file():
                try:
                    return textproto.parse(file.read_text("utf-8-sig", "replace"))
                except InvalidModel as error:
                    raise InvalidModel(f"in {file}, {error}") from None
        return textproto.Message()

    def write(self, folder: Path, version: int, step_names: list[str]) -> None:
        config, mirror = self.config(), Mirror()
        inside = folder / str(max(version, 1))
        if self.version.is_file():
            name = config["default_model_filename"] or f"model{self.version.suffix.lower()}"
            mirror.add(self.version, inside / name)
        else:
            mirror.add(self.version, inside)
        # Labels, warm-up data and the like, which Triton looks for beside the config.
        named = f"{config} {' '.join(formats.TRITON_FOLDERS)}"
        for place in (place for place in (self.version, self.top) if place and place.is_dir()):
            for path in place.iterdir():
                is_beside = place != self.version and path.is_file()
                is_wanted = is_beside or re.search(rf"\b{re.escape(path.name)}(?![\w.])", named)
                is_ours = path.name == CONFIG or version_number(path.name) is not None
                if is_wanted and not is_ours and not os.path.lexists(folder / path.name):
                    mirror.add(path, folder / path.name)
        if config.fields:
            (folder / CONFIG).write_text(str(_adapted(config, step_names)), "utf-8")


def steps(config: textproto.Message) -> list[textproto.Message]:
    return [
        s for ensemble in config.messages("ensemble_scheduling") for s in ensemble.messages("step")
    ]


def _adapted(config: textproto.Message, step_names: list[str]) -> textproto.Message:
    config.drop("name")
    config.drop("version_policy")
    for step, name in zip(steps(config), step_names, strict=True):
        step["model_name"], step["model_version"] = json.dumps(name), "-1"
    for listed in config.messages("model_repository_agents"):  # The sidecar has done that check.
        others = [agent for agent in listed.messages("agents") if agent["name"] != "checksum"]
        listed.fields = [("agents", agent) for agent in others]
    if not any(listed.fields for listed in config.messages("model_repository_agents")):
        config.drop("model_repository_agents")
    return config
