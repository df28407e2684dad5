"""Finds the parameters of Triton's checksum agent in a config.pbtxt."""

import re
from collections.abc import Iterator

from ..contract.errors import InvalidModel
from ..shared import textproto

_KEY = re.compile(r"\s*md5\s*:(.*)", re.IGNORECASE | re.DOTALL)
_MD5 = re.compile(r"[0-9a-f]{32}")


def parse(text: str) -> Iterator[tuple[str, str]]:
    """Each path that has an `MD5:` parameter, and its digest."""
    if not re.search("""md5:|["']checksum["']""", text, re.IGNORECASE):
        return  # Then it is for Triton alone to judge.
    for message in textproto.parse(text).walk():
        if found := _KEY.fullmatch(message["key"]):
            # A model's own parameters wrap their value.
            wrapped = "".join(inner["string_value"] for inner in message.messages("value"))
            if not _MD5.fullmatch(value := (wrapped or message["value"]).strip().lower()):
                raise InvalidModel(
                    f"the value for {found[0]!r:.200} is {value!r:.80}: "
                    "give the 32 hexadecimal digits that md5sum prints"
                )
            yield found[1].strip(), value
        for inner in message.messages() if message["name"] == "checksum" else ():
            if (key := inner["key"]) and not _KEY.fullmatch(key):
                raise InvalidModel(
                    f"the checksum agent has the key {key!r:.200}: "
                    "write MD5:PATH, or use SHA256SUMS"
                )
