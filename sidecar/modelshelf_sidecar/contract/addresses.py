"""Where a sidecar listens, and the token that it may ask for."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import BadRequest
from .locations import parse_path

DEFAULT_ADDRESS = "127.0.0.1:8077"

_TCP = re.compile(
    r"(?:http://)?(?:(?P<host>[\w.-]*)|\[(?P<ipv6>[0-9a-f:]+)\]):(?P<port>\d{1,5})/?",
    re.ASCII | re.IGNORECASE,
)
_TOKEN = re.compile(r"[!-~]{1,4096}")


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"


@dataclass(frozen=True)
class UnixAddress:
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"


Address = TcpAddress | UnixAddress


def parse_address(address: str, base: Path = Path()) -> Address:
    text = address.strip()
    if text.lower().startswith("unix:"):
        return UnixAddress(parse_path(text[len("unix:") :].removeprefix("//"), base))
    match = _TCP.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise BadRequest(
            f"{text.rpartition('@')[2]!r:.80} is not a sidecar's address: "
            "write it like 127.0.0.1:8077, http://127.0.0.1:8077 or unix:/run/modelshelf.sock"
        )
    return TcpAddress((match["ipv6"] or match["host"] or "0.0.0.0").lower(), int(match["port"]))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_token(token: str) -> str:
    if not _TOKEN.fullmatch(token := token.strip()):
        raise BadRequest(
            "the token must be one word of 1 to 4096 ASCII characters: "
            "`openssl rand -hex 32` makes a good one"
        )
    return token


def read_token(path: Path) -> str:
    try:
        return parse_token(path.read_text("utf-8-sig"))
    except BadRequest as error:
        raise BadRequest(f"{path}: {error}") from None
    except OSError as error:
        raise BadRequest(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadRequest(f"the token file {path} is not UTF-8 text: save it as UTF-8") from None
