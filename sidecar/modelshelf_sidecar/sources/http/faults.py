"""What a server's refusal or silence means, the same for every source."""

import re

from ...contract.errors import UpstreamDenied, UpstreamError
from ..base import Changed, File
from ..retry import Interrupted
from .answer import Answer, NoAnswer

_LONGEST_QUOTE = 500
_QUERY = re.compile(r"\?\S+|\S+=\S+")  # A server may repeat a signed address.
_NEVER_ANSWERED = 501, 505  # The server lacks a feature, so no other try can help.


class Gone(Changed):
    """A 404: the file is not there, or its bucket or repo is not."""


class Silence(Interrupted):
    pass


def refusal(what: str, status: int, if_denied: str, otherwise: str) -> UpstreamError:
    """`what` says what was tried and answered, and the other two are remedies."""
    if status in (401, 403):
        return UpstreamDenied(f"{what}; {if_denied}")
    if status == 407:
        return UpstreamDenied(f"{what}; put the proxy's login into HTTPS_PROXY or HTTP_PROXY")
    if status in (404, 410):
        return Gone(f"{what}; it was deleted after it was listed, so try again")
    if status in (412, 416):
        return Changed(f"{what}; it keeps changing, so try again when the upload is done")
    if (status >= 500 and status not in _NEVER_ANSWERED) or status in (408, 429):
        return Interrupted(f"{what}; try again later")
    return UpstreamError(f"{what}; {otherwise}")


def in_its_words(message: object) -> str:
    """A server's own explanation, to follow its status in an error."""
    words = _QUERY.sub("…", " ".join(str(message or "")[: 2 * _LONGEST_QUOTE].split()))
    shown = "".join(filter(str.isprintable, words))[:_LONGEST_QUOTE].rstrip(".")
    return f" ({shown})" if shown else ""


def changed(address: object) -> Changed:
    return Changed(f"{address} keeps changing: try again when the upload is done")


def silence(
    what: str, host: str, error: Exception, ca_variable: str = "REQUESTS_CA_BUNDLE"
) -> UpstreamError:
    """Names the kind of fault alone: a library's own text can hold a signed URL."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UpstreamError(
            f"the certificate of {host} is not trusted for that host: "
            f"for a private CA, set {ca_variable} to its certificate file"
        )
    if "WRONG_VERSION_NUMBER" in str(error):
        return UpstreamError(f"{host} does not speak TLS: use http://")
    cause = error if isinstance(error, NoAnswer) else type(error).__name__
    return Silence(
        f"{what}: no whole answer from {host} ({cause}); check the endpoint and the network"
    )


def check_span(answer: Answer, file: File, start: int, end: int, address: object) -> None:
    """Some servers ignore Range, so the answer has to prove it."""
    whole = f"bytes 0-{file.size - 1}/"
    span = answer.headers.get("content-range", "") if answer.status == 206 else whole
    if not span.startswith(f"bytes {start}-{end - 1}/"):
        raise UpstreamError(
            f"{address} came with another range than was asked for: "
            "check the server, and any proxy in front of it"
        )
