"""What a server tells its callers of an error. They learn no address or path of the operator's."""

import re

from modelshelf_sidecar.contract import errors

MAX_MESSAGE = 2000

# These are about the operator's setup alone, and can name a bucket or a host in any form.
_IN_PLACE_OF = {
    errors.UpstreamDenied: "the model's source denies access",
    errors.UpstreamError: "the model's source gives no answer",
    errors.SidecarUnavailable: "the sidecar gives no answer",
    errors.ServerUnavailable: "the model server gives no answer",
}
# A folder's name may have spaces, if a slash follows within a few words.
_FOLDERS = r"(?:[^\s/'\"]+(?: [^\s/'\":;,]+){0,3}/+)*+(?:[^\s'\"]*[^\s.,:;'\")])?"
_ADDRESS = rf"\b(?:[a-z][a-z0-9+.-]{{0,20}}://|unix:/){_FOLDERS}"
_HOST = r"(?<![\w.])(localhost|\d+(\.\d+){3}|\[[0-9a-f:]+\]):\d+"
_PATH = rf"(?<![\w/.…-])/(?=[\w.]){_FOLDERS}"
_QUOTED_PATH = r"(?<=')/[^']*(?=')|(?<=\")/[^\"]*(?=\")"
_PLACE = re.compile(f"{_ADDRESS}|{_HOST}|{_QUOTED_PATH}|{_PATH}")
_VERSIONS = re.compile(
    r"(has no (version|label) |names no version|is being published).*"
    r"|has been deleted at its source|gone from its source"
)
_ARGUMENT = re.compile(
    r"\b(?:(trust_code)=True|(loader|runtime|device|workers|environment|max_batch_\w+)s?=(?![\w'\"-])"
    r"|(memory_budget|disk_budget|cache_dir|(?:load|call)_timeout)\b=?)"
)


def for_callers(error: errors.ModelShelfError, name: str) -> str:
    if isinstance(error, errors.BadRequest):  # It is about what the caller sent.
        return str(error)
    if isinstance(error, errors.ModelNotFound):
        if found := _VERSIONS.search(str(error)):
            before = {"gone": "is ", "names": "has a latest that ", "is": "has a version that "}
            return f"{name!r} {before.get(found[0].split()[0], '')}{without_places(found[0])}"
        return f"there is no model {name!r}: POST /v2/repository/index lists the names"
    for kind, message in _IN_PLACE_OF.items():
        if isinstance(error, kind):
            return f"{message}: try again, and see the server's log for the cause"
    return without_places(str(error))


def without_places(message: str) -> str:
    return _PLACE.sub("…", message[:MAX_MESSAGE])


def with_flags(message: str) -> str:
    """The gateway's flags in place of the Predictor's arguments."""
    return _ARGUMENT.sub(lambda m: f"--{(m[1] or m[2] or m[3]).replace('_', '-')}", message)
