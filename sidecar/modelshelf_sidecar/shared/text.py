"""Others' text, made safe to show."""


def one_line(text: str) -> str:
    """A library's message may have line breaks, or codes that a terminal would obey."""
    if text.isprintable():
        return text
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
