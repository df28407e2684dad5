"""What S3 says when it refuses a request, and what the user can do about it."""

import html
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from ...contract.errors import UpstreamDenied, UpstreamError
from ..http.faults import in_its_words, refusal

_FIELD = re.compile(r"<(Code|Message|Region|Endpoint)>([^<]*)</")
_REGION = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")  # It becomes part of a host.
_REGION_IN_HOST = re.compile(r"[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\.com(?:\.cn)?$")
_REGION_IN_MESSAGE = re.compile(r"The (\S+) location constraint is incompatible")
_CLOCK = re.compile(r"RequestTimeTooSkewed|Request has expired|Request is not (yet )?valid")

# S3 gives these with a 400, which would say that no other try can help.
_MEANT_STATUS = {
    **dict.fromkeys(
        ["ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidTokenId"], 403
    ),
    **dict.fromkeys(["RequestTimeout", "ThrottlingException", "KMS.ThrottlingException"], 429),
}


class Refused(NamedTuple):
    """The answer to a HEAD has no body, and so only a status."""

    status: int
    fields: Mapping[str, str]

    @classmethod
    def from_body(cls, status: int, body: bytes) -> Self:
        found = _FIELD.findall(body.decode(errors="replace"))
        return cls(status, {name: html.unescape(text) for name, text in found})

    def region(self) -> str | None:
        """Where it says that the bucket is."""
        if self.status not in (301, 307, 400):
            return None
        in_host = _REGION_IN_HOST.search(self._field("Endpoint"))
        found = in_host or _REGION_IN_MESSAGE.match(self._field("Message"))
        return self._field("Region") or (found[1] if found else None)

    def as_error(self, what: str, if_denied: str) -> UpstreamError:
        code, message = self._field("Code"), self._field("Message")
        if code == str(self.status) or not re.fullmatch(r"[\w.]{1,64}", code):
            code = message = ""  # For want of a body, boto repeats the status.
        what = f"{what}: S3 answered {self.status} {code}".rstrip() + in_its_words(message)
        status = _MEANT_STATUS.get(code, self.status)
        if code in ("SignatureDoesNotMatch", "InvalidAccessKeyId"):
            return UpstreamDenied(f"{what}; check the access key and its secret")
        if code == "InvalidObjectState":
            return UpstreamError(f"{what}; it is archived, as in Glacier, so restore it first")
        if _CLOCK.search(f"{code} {message}"):
            return UpstreamDenied(f"{what}; set this machine's clock right")
        if status in (400, 403) and (code.startswith("KMS.") or "kms:" in message):
            return UpstreamDenied(
                f"{what}; check that the KMS key is enabled, and that the credentials have "
                "kms:Decrypt on it, and kms:GenerateDataKey to write"
            )
        if status == 400 and "a form of Server Side Encryption" in message:
            return UpstreamError(f"{what}; no key is sent for SSE-C, so use SSE-S3 or SSE-KMS")
        return refusal(what, status, if_denied, "check the endpoint and the region")

    def _field(self, name: str) -> str:
        return self.fields.get(name) or ""


def is_region(name: str) -> bool:
    return bool(_REGION.fullmatch(name))
