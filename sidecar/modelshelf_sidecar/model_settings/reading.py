"""Fills the record: modelshelf.yaml beats the files of other tools, and those beat detection."""

import posixpath

from ..contract.errors import InvalidModel
from . import adapter, content, detection, hugging_face, mlflow, mlserver, own_file, triton
from .files import ModelFiles
from .record import Given, ModelSettings


def read_own_settings(files: ModelFiles) -> ModelSettings:
    """Only those of modelshelf.yaml, for a model that no built-in runtime opens."""
    return ModelSettings(**own_file.read(files))


def read_settings(files: ModelFiles, wants_weights: bool = False) -> ModelSettings:
    """`wants_weights` is for a caller who has the torch module already."""
    own = own_file.read(files)
    if "file" in own:
        own["file"] = files.find(own["file"], "modelshelf.yaml")
    if wants_weights:
        own["format"], own["file"] = detection.torch_weights(files, own.get("file"))
        return ModelSettings(**own)
    given = _overridden(_of_other_tools(files, own), own)
    is_detected = "format" not in given
    given["format"], given["file"] = detection.detect(files, given.get("format"), given.get("file"))
    return ModelSettings(**given | _shown_by_its_files(files, given, is_detected))


def _of_other_tools(files: ModelFiles, own: Given) -> Given:
    given = _overridden(triton.read(files), mlserver.read(files))
    if (folder := _mlflow_folder(files, own.get("file", given.get("file")))) is None:
        return given
    if own.get("file") == folder:  # It only says where the MLmodel is, which names the file.
        del own["file"]
    wants_pyfunc = own.get("format") == "mlflow"
    return _overridden(given, mlflow.read(files, folder, wants_pyfunc))


def _mlflow_folder(files: ModelFiles, named: str | None) -> str | None:
    """A run's artifacts have the model in a folder, such as model/."""
    folders = [posixpath.dirname(p) for p in files.paths if posixpath.basename(p) == mlflow.NAME]
    if named in folders or "" in folders:
        return named if named in folders else ""
    is_all_there_is = len(folders) == 1 and not named and not detection.detect(files, None, None)[0]
    return folders[0] if is_all_there_is else None


def _overridden(given: Given, later: Given) -> Given:
    """`later` wins. A new format drops the earlier file, method and task, and a new file drops
    the earlier format.
    """
    later = {key: value for key, value in later.items() if value is not None}
    if any(later.get(key, given.get(key)) != given.get(key) for key in ("format", "file")):
        is_new_format = (
            "format" in given and later.get("format", given["format"]) != given["format"]
        )
        stale = ("file", "method", "task") if is_new_format else ("format",) * ("file" in given)
        given = {key: value for key, value in given.items() if key not in stale}
    return given | later


def _shown_by_its_files(files: ModelFiles, given: Given, is_detected: bool) -> Given:
    format, file = given["format"], given["file"]
    is_hugging_face = format in ("transformers", "sentence-transformers")
    # Those libraries would open an adapter too, with a base from wherever its files say.
    if format == "peft" or (is_hugging_face and adapter.is_adapter(files.inside(file))):
        return adapter.read(files.inside(file), given.get("base"))
    if given.get("base"):
        raise InvalidModel("its modelshelf.yaml has `base`, but it is no adapter: remove that key")
    if is_hugging_face:
        return hugging_face.read(files.inside(file), format, given.get("task"), is_detected)
    if format in detection.PICKLES:
        return {"runs_code": f"the pickle {file}"}
    if format == "torch" and not content.is_torch_weights(
        files.read_start(file, content.START_BYTES)
    ):
        return {"runs_code": f"the torch program in {file}"}
    runs_code = {"torchserve": "a TorchServe handler", "mlflow": "an MLflow Python model"}
    return {"runs_code": runs_code.get(format), "lacks_network": format in ("torch", "safetensors")}
