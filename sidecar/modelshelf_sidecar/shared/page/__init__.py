"""The live page, as one document that loads nothing else."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = "".join(map(_read, ("text.js", "charts.js", "sections.js", "table.js", "main.js")))

HTML = Template(_read("page.html")).substitute(style=_STYLE, script=_SCRIPT).encode()
HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src {_allowed(_SCRIPT)}; style-src {_allowed(_STYLE)}; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-cache",
}
