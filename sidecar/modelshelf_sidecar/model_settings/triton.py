"""What Triton's config.pbtxt says of a model that runs in this process."""

from ..contract.errors import InvalidModel
from ..shared import textproto
from .files import ModelFiles
from .record import Field, Given

NAME = "config.pbtxt"


def read(files: ModelFiles) -> Given:
    if not (home := files.nearest(NAME)):
        return {}
    try:
        config = textproto.parse(home.read(NAME).decode("utf-8-sig", "replace"))
        batch = (-1,) * (int(config["max_batch_size"] or 0) > 0)
        given: Given = {
            f"{side}s": tuple(_field(tensor, batch) for tensor in config.messages(side))
            for side in ("input", "output")
        }
    except (InvalidModel, ValueError):  # The format's own file needs none of this to load.
        return {}
    if (file := config["default_model_filename"]) in files.paths or files.has_folder(file):
        given["file"] = file
    return given


def _field(tensor: textproto.Message, batch: tuple[int, ...]) -> Field:
    kind = tensor["data_type"].removeprefix("TYPE_").lower()
    dtype = {"string": "str", "bf16": "float32"}.get(kind, kind.replace("fp", "float"))
    dims = (int(v[0]) for name, v in tensor.fields if name == "dims" and isinstance(v, list))
    return Field(tensor["name"], dtype, (*batch, *dims), tensor["optional"].lower() != "true")
