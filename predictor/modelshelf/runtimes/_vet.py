"""What a load would say of a model's files, for `check` and `publish`. It loads nothing."""

from modelshelf_sidecar.contract.errors import InvalidModel, ModelShelfError
from modelshelf_sidecar.model_settings.files import ModelFiles
from modelshelf_sidecar.model_settings.reading import read_own_settings
from modelshelf_sidecar.model_settings.record import NeedsSetup

from .._protocols.messages import with_flags
from ._opening import check_loadable, settings_of
from ._options import Options


def vet(
    files: ModelFiles, trust_code: bool = False, has_loader: bool = False
) -> tuple[str | None, ModelShelfError | str | None]:
    """Gives the format, and the model's flaw or a text for what the operator has to set up."""
    options, format = Options(trust_code=trust_code), None
    try:
        if has_loader:  # Only the loader knows what it can open.
            return read_own_settings(files).format, None
        format = (settings := settings_of(files, options)).format
        check_loadable(files, settings, options)
    except NeedsSetup as error:
        return format, with_flags(str(error))
    except InvalidModel as error:
        return format, InvalidModel(with_flags(str(error)))
    return format, None
