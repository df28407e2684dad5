"""A whole request and answer, for the models that TorchServe's protocol hands them to."""

import email
import email.policy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes

from modelshelf_sidecar.contract.errors import BadRequest

from .bodies import parse_body, parse_json

MAX_FIELDS = 1000

_FORM, _URL_FORM = "multipart/form-data", "application/x-www-form-urlencoded"
# curl gives that type to any body, so it takes more to be a form.
_USUAL_FIELD = re.compile(rb"(data|body)=.*", re.DOTALL)
_ANY_FIELDS = re.compile(rb"[\w.-]+=[^&\s=]++(&[\w.-]+=[^&\s=]*+)*+")


class Field(NamedTuple):
    content: bytes
    content_type: str

    def for_handler(self) -> Any:
        """Bytes, unless their type is named."""
        if self.content_type.endswith("json"):
            return parse_json(self.content)
        return self._text_if_possible() if self.content_type.startswith("text/") else self.content

    def for_model(self) -> Any:
        """What the bytes hold, whatever they are called."""
        if self.content_type.endswith("json") or self.content_type.startswith("text/"):
            return self.for_handler()
        with suppress(BadRequest):
            if isinstance(parsed := parse_json(self.content), list | dict):
                return parsed
        return self._text_if_possible()

    def as_files(self) -> Any:
        """The bytes themselves, or those that JSON holds as {"b64": …}."""
        is_json = self.content_type.endswith("json") or self.content.startswith((b'{"', b"[{"))
        return parse_body(self.content) if is_json else self.content

    def _text_if_possible(self) -> str | bytes:
        with suppress(UnicodeDecodeError):
            return self.content.decode("utf-8-sig")
        return self.content


class HttpRequest(NamedTuple):
    headers: Mapping[str, str]  # with names in lower case
    body: bytes
    query: str = ""

    def fields(self, of_any_name: bool = False) -> dict[str, Field]:
        """Those of a form, or else the whole body as `body`."""
        named = self.headers.get("content-type", "")
        kind = named.partition(";")[0].strip().lower()
        if kind == _FORM:
            return _form(named, self.body)
        if kind == _URL_FORM and of_any_name and _ANY_FIELDS.fullmatch(self.body):
            return _url_form(self.body.decode("latin-1"))
        if kind == _URL_FORM and (usual := _USUAL_FIELD.fullmatch(self.body)):
            content = unquote_to_bytes(self.body.partition(b"=")[2].replace(b"+", b" "))
            return {usual[1].decode(): Field(content, "")}
        return {"body": Field(self.body, kind)}

    def query_fields(self) -> dict[str, Field]:
        return _url_form(self.query)


class HttpAnswer(NamedTuple):
    output: Any
    headers: Mapping[str, str]
    status: int = 200


def _form(content_type: str, body: bytes) -> dict[str, Field]:
    head = f"Content-Type: {content_type}\r\n\r\n".encode("utf-8", "replace")
    _check_count(body.lower().count(b"\ncontent-disposition:"))
    fields = {}
    for part in email.message_from_bytes(head + body, policy=email.policy.HTTP).iter_parts():
        name = str(part.get_param("name", "body", "content-disposition"))
        if name in fields or not isinstance(content := part.get_payload(decode=True), bytes):
            raise BadRequest(f"the form's field {name!r:.80} has several parts: send one")
        fields[name] = Field(content, part.get_content_type() if part["content-type"] else "")
    if not fields:
        raise BadRequest("the form has no fields: check its boundary")
    return fields


def _url_form(text: str) -> dict[str, Field]:
    _check_count(text.count("&"))
    pairs = parse_qsl(text, keep_blank_values=True, encoding="latin-1")
    return {name: Field(value.encode("latin-1", "replace"), "") for name, value in pairs}


def _check_count(fields: int) -> None:
    if fields > MAX_FIELDS:
        raise BadRequest(f"the form has over {MAX_FIELDS:,} fields, which is the limit")
