"""Protobuf's text format, as in Triton's config.pbtxt, read and written without its schema."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..contract.errors import InvalidModel

MAX_DEPTH = 100

_STRING = r""" "(?: [^"\\\n] | \\. )*+" | '(?: [^'\\\n] | \\. )*+' """
_TOKEN = re.compile(
    rf"""
      (?: [\s:] | \#[^\n]* )++
    | (?P<string> {_STRING} )
    | (?P<open> [{{<] ) | (?P<close> [}}>] )
    | (?P<word> [^\s,;:\#"'{{}}<>\[\]]++ )
    | (?P<mark> [\[\],;] )
    | (?P<stray> . )
    """,
    re.VERBOSE,
)


@dataclass
class Message:
    """A list is its field repeated. A scalar is its tokens as written, quotes and all."""

    fields: list[tuple[str, "Message | list[str]"]] = field(default_factory=list)

    def __str__(self) -> str:
        return "".join(
            f"{name} {{\n{value}}}\n"
            if isinstance(value, Message)
            else f"{name}: {' '.join(value)}\n"
            for name, value in self.fields
        )

    def __getitem__(self, name: str) -> str:
        """The text of a scalar, or "" if there is none. Strings side by side are one."""
        tokens = (
            t for n, value in self.fields if n == name and isinstance(value, list) for t in value
        )
        return "".join(_unescaped(t[1:-1]) if t[0] in "\"'" else t for t in tokens)

    def __setitem__(self, name: str, token: str) -> None:
        self.drop(name)
        self.fields.append((name, [token]))

    def drop(self, name: str) -> None:
        self.fields = [(other, value) for other, value in self.fields if other != name]

    def messages(self, name: str | None = None) -> list["Message"]:
        return [v for n, v in self.fields if isinstance(v, Message) and name in (n, None)]

    def walk(self) -> Iterator["Message"]:
        for inner in self.messages():
            yield from inner.walk()
            yield inner


@dataclass
class _Level:
    message: Message
    name: str = ""  # of the field whose value comes next
    in_list: bool = False

    def add(self, value: Message | list[str]) -> None:
        self.message.fields.append((self.name, value))
        self.name = self.name if self.in_list else ""


def parse(text: str) -> Message:
    stack, strings = [_Level(Message())], list[str]()
    for token in _TOKEN.finditer(text):
        if not (kind := token.lastgroup):
            continue
        level, strings = stack[-1], strings if kind == "string" else []
        if kind == "string":
            if not strings:
                level.add(strings)
            strings.append(token[0])
        elif kind == "word" and level.name:
            level.add([token[0]])
        elif kind == "word":
            level.name = token[0]
        elif kind == "mark":
            level.in_list = token[0] == "[" or (level.in_list and token[0] != "]")
            level.name = level.name if level.in_list else ""
        elif kind == "open" and len(stack) <= MAX_DEPTH:
            level.add(inner := Message())
            stack.append(_Level(inner))
        elif kind == "close" and len(stack) > 1:
            stack.pop()
        else:
            line = text.count("\n", 0, token.start()) + 1
            cause = (
                f"nests deeper than {MAX_DEPTH}" if kind == "open" else f"has a stray {token[0]}"
            )
            raise InvalidModel(f"line {line} {cause}: mend its quotes and brackets")
    if len(stack) > 1:
        raise InvalidModel("it ends before its last bracket is closed: upload all of it")
    return stack[0].message


def _unescaped(literal: str) -> str:
    """Only the escapes that protobuf writes in a name, so that a Windows path stays as it is."""

    def unescape(found: re.Match[bytes]) -> bytes:
        return codecs.decode(found[0], "unicode_escape").encode("latin-1")

    escapes = rb"""\\(?:[\\"']|[0-3][0-7][0-7]|x[0-9a-fA-F]{2})"""
    return re.sub(escapes, unescape, literal.encode()).decode(errors="replace")
