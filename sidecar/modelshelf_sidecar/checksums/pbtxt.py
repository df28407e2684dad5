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
_KEY = re.compile(r"\s*md5\s*:(.*)", re.IGNORECASE | re.DOTALL)
_MD5 = re.compile(r"[0-9a-f]{32}")


class _Message:
    def __init__(self) -> None:
        self.strings: dict[str, list[str]] = {}
        self.keys_inside: list[str] = []

    def __getitem__(self, field: str) -> str:
        # Strings side by side are one.
        return _unescaped("".join(self.strings[field])) if field in self.strings else ""


def parse(text: str) -> Iterator[tuple[str, str]]:
    """Each path that has an `MD5:` parameter, and its digest."""
    if not re.search("""md5:|["']checksum["']""", text, re.IGNORECASE):
        return  # Then it is for Triton alone to judge.
    for message in _messages(text):
        if found := _KEY.fullmatch(message["key"]):
            if not _MD5.fullmatch(value := message["value"].strip().lower()):
                raise InvalidModel(
                    f"the value for {found[0]!r:.200} is {value!r:.80}: "
                    "give the 32 hexadecimal digits that md5sum prints"
                )
            yield found[1].strip(), value
        for key in message.keys_inside if message["name"] == "checksum" else ():
            if not _KEY.fullmatch(key):
                raise InvalidModel(
                    f"the checksum agent has the key {key!r:.200}: "
                    "write MD5:PATH, or use SHA256SUMS"
                )


def _messages(text: str) -> Iterator[_Message]:
    """Those with strings in them, however deep."""
    stack, field = [_Message()], ""
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "word":
            field = token[0]
        elif kind == "string":
            stack[-1].strings.setdefault(field, []).append(token[0][1:-1])
        elif kind == "open" and len(stack) <= MAX_DEPTH:
            stack.append(_Message())
        elif kind == "close" and len(stack) > 1:
            if strings := (message := stack.pop()).strings:
                if "string_value" in strings:  # A model's own parameters wrap their value.
                    stack[-1].strings["value"] = strings["string_value"]
                if "key" in strings:
                    stack[-1].keys_inside.append(message["key"])
                yield message
        elif kind:
            line = text.count("\n", 0, token.start()) + 1
            cause = (
                f"nests deeper than {MAX_DEPTH}" if kind == "open" else f"has a stray {token[0]}"
            )
            raise InvalidModel(f"line {line} {cause}: mend its quotes and brackets")
    if len(stack) > 1:
        raise InvalidModel("it ends before its last bracket is closed: upload all of it")


def _unescaped(literal: str) -> str:
    """Only the escapes that protobuf writes in a name, so that a Windows path stays as it is."""

    def unescape(found: re.Match[bytes]) -> bytes:
        return codecs.decode(found[0], "unicode_escape").encode("latin-1")

    escapes = rb"""\\(?:[\\"']|[0-3][0-7][0-7]|x[0-9a-fA-F]{2})"""
    return re.sub(escapes, unescape, literal.encode()).decode(errors="replace")
