"""An MLflow server as its own variables describe it, and what its refusals mean."""

import configparser
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import unquote, urlencode

import msgspec

from ...contract.errors import BadRequest, UpstreamError
from ...contract.locations import WebLocation, parse_location
from ...tls.trust import Trust, context_for
from ..http import client
from ..http.answer import Answer
from ..http.faults import Gone, in_its_words, refusal
from ..retry import Retries
from ..tally import count_listing

T = TypeVar("T")

_MAX_ANSWER_BYTES = 256 << 20
_UNSUPPORTED = "MLFLOW_TRACKING_AWS_SIGV4", "MLFLOW_TRACKING_AUTH"


class Invalid(UpstreamError):
    """MLflow does not accept a value of the request."""


class Server:
    def __init__(self, variable: str, retries: Retries) -> None:
        location = _location(variable)
        self.url, self.retries = location.origin + location.path.rstrip("/"), retries
        self._variable, self.workspace = variable, _setting("MLFLOW_WORKSPACE")
        self._headers, self.identity = _credentials(location)
        if self.workspace:
            self._headers["X-MLFLOW-WORKSPACE"] = self.workspace
        self._trust = _trust()

    def ask(self, route: str, kind: type[T], **query: str | int) -> T:
        """Raises Gone only if MLflow itself says that there is no such thing."""

        def attempt() -> T:
            count_listing()
            url = f"{self.url}/api/2.0/{route}?{urlencode(query)}"
            with self.get(url, f"the MLflow server {self.url}") as answer:
                content = bytearray()
                for piece in answer.body(client.PIECE_BYTES):
                    content += piece
                    if len(content) > _MAX_ANSWER_BYTES:
                        break
            try:
                return msgspec.json.decode(content, type=kind, strict=False)
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                raise UpstreamError(
                    f"{self.url} does not answer as MLflow: check {self._variable}"
                ) from None

        return self.retries.run(attempt)

    @contextmanager
    def get(
        self, url: str, address: str, headers: Mapping[str, str] = {}, patience: float = 1
    ) -> Iterator[Answer]:
        """One try. The credentials go only to the server itself."""
        is_own = url.startswith(f"{self.url}/")
        stall_seconds = patience * self.retries.stall_seconds
        own = (self._headers, stall_seconds, self._trust) if is_own else ({}, stall_seconds, None)
        with client.get(client.Request(url, address, *own), headers) as (answer, _):
            if answer.status != 200:
                raise self._refusal(address, answer)
            yield answer

    def _refusal(self, address: str, answer: Answer) -> UpstreamError:
        said: Any = {}
        if "json" in answer.headers.get("content-type", ""):
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                said = msgspec.json.decode(answer.start_of_body(), type=dict)
        code = str(said.get("error_code", ""))
        what = f"cannot read {address}: it answered {answer.status} {code:.64}".rstrip()
        what += in_its_words(said.get("message"))
        if code == "INVALID_PARAMETER_VALUE":
            return Invalid(f"{what}; check the address")
        if code == "RESOURCE_DOES_NOT_EXIST":
            return Gone(f"{what}; it was deleted after it was listed, so try again")
        return refusal(
            what,
            400 if answer.status in (404, 410) else answer.status,  # A proxy's 404 is no deletion.
            "check MLFLOW_TRACKING_TOKEN or the user and password, and that the server's "
            "--allowed-hosts has this host",
            f"check {self._variable}",
        )


@cache
def registry_server(retries: Retries) -> Server:
    is_apart = _setting("MLFLOW_REGISTRY_URI")
    return Server("MLFLOW_REGISTRY_URI" if is_apart else "MLFLOW_TRACKING_URI", retries)


@cache
def tracking_server(retries: Retries) -> Server:
    """It knows the runs, and passes their files on."""
    is_set = _setting("MLFLOW_TRACKING_URI")
    return Server("MLFLOW_TRACKING_URI", retries) if is_set else registry_server(retries)


def _location(variable: str) -> WebLocation:
    address = _setting(variable)
    if address.lower().startswith(("http://", "https://")):
        location = parse_location(address)
        assert isinstance(location, WebLocation)
        return location
    raise BadRequest(
        f"models:/ needs an MLflow server: set {variable} to its http:// or https:// address"
        + (". A database, a folder and Databricks are not read" if address else "")
    )


def _credentials(location: WebLocation) -> tuple[dict[str, str], str]:
    """The headers, and what `modelshelf check` calls them. As in MLflow, a login beats a token."""
    for variable in _UNSUPPORTED:
        if _setting(variable).lower() not in ("", "false", "0"):
            raise BadRequest(
                f"{variable} is not supported: unset it, and give a token or a user and password"
            )
    saved, variables = _saved_login(), ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
    user, password = (_setting(name) or saved.get(name.lower()) for name in variables)
    if user and password:
        return client.basic_auth(f"{user}:{password}"), f"the user {user}"
    if token := _setting("MLFLOW_TRACKING_TOKEN"):
        return {"Authorization": f"Bearer {token}"}, "the token in MLFLOW_TRACKING_TOKEN"
    if location.login:
        return client.basic_auth(unquote(location.login)), "the login in the address"
    return {}, "none: there is no token and no user"


def _saved_login() -> dict[str, str]:
    parser, path = configparser.ConfigParser(), os.path.expanduser("~/.mlflow/credentials")
    try:
        parser.read(path, "utf-8-sig")
        return dict(parser["mlflow"]) if "mlflow" in parser else {}
    except (configparser.Error, UnicodeDecodeError):  # Its text may quote the password.
        raise BadRequest(
            f"{path} is not valid: begin it with [mlflow], and write a % as %%"
        ) from None


def _trust() -> Trust | None:
    authority, own = (_setting(f"MLFLOW_TRACKING_{of}_CERT_PATH") for of in ("SERVER", "CLIENT"))
    is_insecure = _setting("MLFLOW_TRACKING_INSECURE_TLS").lower() in ("true", "1")
    if not (authority or own or is_insecure):
        return None
    trust = Trust(
        authority or client.usual_trust().bundle, client_certificate=own, verify=not is_insecure
    )
    try:
        context_for(trust)
    except OSError:
        raise BadRequest(
            "MLFLOW_TRACKING_SERVER_CERT_PATH or MLFLOW_TRACKING_CLIENT_CERT_PATH does not lead "
            "to certificates in PEM: mend or unset it"
        ) from None
    return trust


def _setting(variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()).isprintable():
        raise BadRequest(f"{variable} has a line break or the like in it: copy it again")
    return value
