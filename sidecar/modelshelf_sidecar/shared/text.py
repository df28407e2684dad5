"""Wording that messages, the command line and the page have in common."""

from collections.abc import Sequence


def one_line(text: str) -> str:
    """A library's message may have line breaks, or codes that a terminal would obey."""
    if text.isprintable():
        return text
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def counted(number: int, thing: str) -> str:
    """`1 model`, or `1,200 models`."""
    return f"{number:,} {thing}{'s' * (number != 1)}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 4 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
