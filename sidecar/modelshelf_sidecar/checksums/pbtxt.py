"""Finds the parameters of Triton's checksum agent in a config.pbtxt, which is protobuf's text."""

import codecs
import re
from collections.abc import Iterator

from ..contract.errors import InvalidModel

MAX_DEPTH = 100

_TOKEN = re.compile(
    r"""
      (?: [\s,;:] | \#[^\n]* )++
    | (?P<string> "(?: [^"\\\n] | \\. )*+" | '(?: [^'\\\n] | \\. )*+' )
    | (?P<open> [{<] ) | (?P<close> [}>] )
    | (?P<word> [^\s,;:\#"'{}<>\[\]]++ )
    | [\[\]]
    | (?P<stray> . )
    """,
    re.VERBOSE,
)
_MD5 = re.compile(r"[0-9a-f]{32}")


def parse(text: str) -> Iterator[tuple[str, str]]:
    """Each path that has an `MD5:` parameter, and its digest."""
    if "md5:" not in text.lower():  # Then it is for Triton alone to judge.
        return
    for fields in _messages(text):
        algorithm, colon, path = fields.get("key", "").partition(":")
        if colon and algorithm.strip().lower() == "md5":
            if not _MD5.fullmatch(value := fields.get("value", "").strip().lower()):
                raise InvalidModel(
                    f"the value for {fields['key']!r:.200} is {value!r:.80}: "
                    "give the 32 hexadecimal digits that md5sum prints"
                )
            yield path.strip(), value


def _messages(text: str) -> Iterator[dict[str, str]]:
    """The string fields of every message, however deep."""
    open_messages: list[dict[str, list[str]]] = [{}]
    field = ""
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "word":
            field = token[0]
        elif kind == "string":  # Strings side by side are one.
            open_messages[-1].setdefault(field, []).append(token[0][1:-1])
        elif kind == "open" and len(open_messages) <= MAX_DEPTH:
            open_messages.append({})
        elif kind == "close" and len(open_messages) > 1:
            fields = open_messages.pop()
            if "string_value" in fields:  # A model's own parameters wrap their value.
                open_messages[-1]["value"] = fields["string_value"]
            yield {name: _unescaped("".join(fields.get(name, ()))) for name in ("key", "value")}
        elif kind:
            line = text.count("\n", 0, token.start()) + 1
            cause = (
                f"nests deeper than {MAX_DEPTH}" if kind == "open" else f"has a stray {token[0]}"
            )
            raise InvalidModel(f"line {line} {cause}: mend its quotes and brackets")
    if len(open_messages) > 1:
        raise InvalidModel("it ends before its last bracket is closed: upload all of it")


def _unescaped(literal: str) -> str:
    """Only the escapes that protobuf writes in a name, so that a Windows path stays as it is."""

    def unescape(found: re.Match[bytes]) -> bytes:
        return codecs.decode(found[0], "unicode_escape").encode("latin-1")

    escapes = rb"""\\(?:[\\"']|[0-3][0-7][0-7]|x[0-9a-fA-F]{2})"""
    return re.sub(escapes, unescape, literal.encode()).decode(errors="replace")
