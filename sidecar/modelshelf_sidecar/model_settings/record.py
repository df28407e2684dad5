"""The record of how to load and call one revision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..contract.errors import InvalidModel

MAX_BATCH_DELAY = 30  # seconds

Given = dict[str, Any]  # some of the record's fields, as one file gives them


class NeedsSetup(InvalidModel):
    """The files may well be sound: what is missing is a package, a loader or trust."""


class Field(NamedTuple):
    """A column or a tensor that a model's files declare."""

    name: str | None
    dtype: str | None  # as NumPy names it, or "str" or "bytes"; None for nested values
    shape: tuple[int, ...] | None = None  # None for a column
    is_required: bool = True


@dataclass(frozen=True)
class ModelSettings:
    """Paths are relative to the version's folder."""

    # The keys of modelshelf.yaml.
    format: str | None = None
    file: str = ""  # or folder, for a format that is one
    method: str | None = None
    task: str | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    example: Any = None
    loader: str | None = None
    environment: str | None = None
    base: str | None = None  # a model's name, perhaps with a colon and a version's number
    max_batch_size: int | None = None
    max_batch_delay: float | None = None

    # What only detection and the files of other tools say.
    inputs: tuple[Field, ...] = ()
    outputs: tuple[Field, ...] = ()
    # Defaults like `parameters`, but those that the model lacks are ignored, as MLflow does.
    declared_parameters: Mapping[str, Any] = field(default_factory=dict)
    is_plain_catboost: bool = False  # It was neither a classifier nor a regressor.
    takes_frames: bool = False
    code_folders: tuple[str, ...] = ()  # They hold modules that the model imports.
    parts: Mapping[str, str] = field(default_factory=dict)  # a pipeline's tokenizer and the like
    # A transformers model's config.json, or an adapter's adapter_config.json.
    config: Mapping[str, Any] = field(default_factory=dict)
    runs_code: str | None = None  # what in it needs trust, if that shows before it is opened
    lacks_network: bool = False  # It is torch weights alone.
    custom_runtime: str | None = None  # the class that MLServer would run it with
