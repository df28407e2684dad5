"""The usual Azure settings, turned into a client and into signed reads."""

import base64
import hmac
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import ContainerClient

from ...contract.errors import BadRequest
from ..http import client
from ..http.connections import CONNECT_SECONDS
from ..retry import USUAL_RETRIES, Retries

_SCOPE = "https://storage.azure.com/.default"
_RENEWAL_SECONDS = 300
_VERSION = "2021-08-06"  # The library's default may be too new for Azurite, or for some regions.


class Place(NamedTuple):
    container: str
    # As MLflow's registry gives it. It beats the variable that names an account, but no endpoint.
    account_url: str | None


class _Tokens:
    """Keeps a token until it is due, since some credentials run a program for each."""

    def __init__(self) -> None:
        self._credential = DefaultAzureCredential()
        self._token, self._lock = AccessToken("", 0), threading.Lock()

    def get_token(self, *_: str, **__: object) -> AccessToken:
        with self._lock:
            if self._token.expires_on < time.time() + _RENEWAL_SECONDS:
                self._token = self._credential.get_token(_SCOPE)
            return self._token


class Session:
    def __init__(self, place: Place, retries: Retries) -> None:
        self._retries = retries
        self.client, self._tokens = _client(place, retries), None
        self._key: str | None = getattr(self.client.credential, "account_key", None)
        base64.b64decode(self._key or "", validate=True)
        self._url, _, self._sas = self.client.url.partition("?")
        self.identity = "the account's key" if self._key else "a SAS token"
        self.is_anonymous = False
        if not (self._key or self._sas):
            try:
                (tokens := _Tokens()).get_token()
            except (ClientAuthenticationError, ValueError) as error:
                if os.environ.get("AZURE_CLIENT_ID"):  # An identity was meant, and has failed.
                    raise ClientAuthenticationError(str(error)) from None
                self.identity, self.is_anonymous = "none: no credentials were found", True
            else:
                self.client, self._tokens = _client(place, retries, tokens), tokens
                self.identity = "an Entra ID token, from DefaultAzureCredential"

    def request(self, key: str, address: str) -> client.Request:
        sas, headers = self._sas, {"x-ms-version": self.client.api_version}
        if self._key:
            sas = _sas_to_read(str(self.client.account_name), self.client.container_name, self._key)
        elif self._tokens:
            headers["Authorization"] = f"Bearer {self._tokens.get_token().token}"
        url = f"{self._url}/{quote(key)}?{sas}".removesuffix("?")
        return client.Request(url, address, headers, self._retries.stall_seconds)


def endpoint(place: Place) -> str:
    """The account's address. It looks for no credentials."""
    return _client(place, USUAL_RETRIES).url.partition("?")[0].rpartition("/")[0]


def _sas_to_read(account: str, container: str, key: str) -> str:
    """The library would sign for its own newest version, whichever one its client is given."""
    now = datetime.now(UTC)
    start, expiry = (  # It begins early, for a clock that runs ahead.
        f"{now + timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}" for minutes in (-15, 60)
    )
    # The empty lines stand for limits and for response headers, of which we set none.
    lines = "r", start, expiry, f"/blob/{account}/{container}", *[""] * 3, _VERSION, "c", *[""] * 7
    signature = hmac.digest(base64.b64decode(key), "\n".join(lines).encode(), "sha256")
    fields = {"sp": "r", "st": start, "se": expiry, "sv": _VERSION, "sr": "c"}
    return urlencode({**fields, "sig": base64.b64encode(signature)})


def _client(place: Place, retries: Retries, tokens: _Tokens | None = None) -> ContainerClient:
    options: dict[str, Any] = {
        "retry_total": 0,
        "connection_timeout": CONNECT_SECONDS,
        "read_timeout": retries.stall_seconds,
        "api_version": _VERSION,
    }
    account, url = _setting("ACCOUNT", "ACCOUNT_NAME"), _setting("SERVICE_ENDPOINT", "ENDPOINT")
    container = place.container
    if place.account_url and not url:
        url, account = place.account_url, place.account_url.partition("//")[2].partition(".")[0]
    key, sas = _setting("KEY", "ACCOUNT_KEY", "ACCESS_KEY"), _setting("SAS_TOKEN", "SAS_KEY")
    try:
        if connection := _setting("CONNECTION_STRING"):
            return ContainerClient.from_connection_string(connection, container, tokens, **options)
        if account or url:
            url = url or f"https://{account}.blob.core.windows.net"
            keyed = {"account_name": account, "account_key": key} if account and key else key
            return ContainerClient(url, container, tokens or keyed or sas or None, **options)
    except (ValueError, TypeError):  # Its text may quote a secret.
        raise BadRequest(
            "the AZURE_STORAGE_ variables are not valid: copy the connection string or the "
            "account's name again, and use https:// with an Entra ID identity"
        ) from None
    raise BadRequest(
        f"az://{container} names no storage account: "
        "set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING"
    )


def _setting(*names: str) -> str:
    """The Azure CLI, Terraform and the fsspec libraries each have their own names."""
    values = (os.environ.get(f"AZURE_STORAGE_{name}", "").strip() for name in names)
    return next(filter(None, values), "")
