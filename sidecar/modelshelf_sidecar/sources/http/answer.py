"""Reads one HTTP answer from a connection.

We do that ourselves, since a general client takes longer over a small file than the rest of its
fetch does, and passes each 16 KiB of a TLS body through several layers of Python.
"""

from collections.abc import Generator, Iterator

from ...tls.trust import name_of
from .links import Link

_MAX_HEAD_BYTES = 64 << 10
_MAX_EXTRAS = 16  # early answers, and lines in a trailer
_READ_AHEAD = 16 << 10


class NoAnswer(Exception):
    """Its text is safe to show: it has nothing from the request."""


class Answer:
    def __init__(self, link: Link) -> None:
        self._link, self._unread = link, b""
        self.is_read = False
        for _ in range(_MAX_EXTRAS):  # A 1xx comes before the real answer.
            first, *lines = self._until(b"\r\n\r\n").decode("latin-1").split("\r\n")
            version, _space, rest = first.partition(" ")
            if not version.startswith("HTTP/1.") or not rest[:3].isdecimal():
                raise NoAnswer("the answer is not HTTP")
            self.status = int(rest[:3])
            if self.status >= 200:
                break
        fields = (line.partition(":") for line in lines)
        self.headers = {name.lower(): value.strip() for name, _, value in fields}
        closing = "close" in self.headers.get("connection", "").lower()
        self.keeps_open = version == "HTTP/1.1" and not closing

    def body(self, piece_size: int) -> Generator[memoryview, None, None]:
        """Each piece is overwritten by the next. What came before a fault is yielded first."""
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            while size := _number(self._until(b"\r\n").partition(b";")[0].decode("latin-1"), 16):
                yield from self._pieces(size, piece_size)
                self._until(b"\r\n")
            trailer_ends = any(not self._until(b"\r\n") for _ in range(_MAX_EXTRAS))
            self.is_read = trailer_ends and not self._unread
        elif length := self.headers.get("content-length"):
            yield from self._pieces(_number(length, 10), piece_size)
            self.is_read = not self._unread
        else:
            yield from self._pieces(1 << 62, piece_size, ends_at_close=True)

    def start_of_body(self, size: int = 4096) -> bytes:
        """A body that ends there is read to its end, which lets the connection stay open."""
        start = b""
        for piece in self.body(size):
            if len(start := start + piece) > size:
                break
        return start[:size]

    def _pieces(self, left: int, size: int, ends_at_close: bool = False) -> Iterator[memoryview]:
        buffer, link = self._link.buffer(min(size, left)), self._link
        while left:
            wanted = min(len(buffer), left)
            ahead, self._unread = self._unread[:wanted], self._unread[wanted:]
            buffer[: (filled := len(ahead))] = ahead
            fault = ""  # A kept exception would form a circle that holds on to the buffer.
            try:
                while filled < wanted and (count := link.fill(buffer, filled, wanted)):
                    filled += count
            except OSError as error:
                fault = name_of(error)
            if filled:
                yield buffer[:filled]
            if filled < wanted:
                if ends_at_close and not fault:
                    return
                raise NoAnswer(fault or "the body was cut short")
            left -= filled

    def _until(self, mark: bytes) -> bytes:
        while (end := self._unread.find(mark)) < 0:
            if len(self._unread) > _MAX_HEAD_BYTES:
                raise NoAnswer("the answer's head is too long")
            if not (received := self._link.receive(_READ_AHEAD)):
                raise ConnectionResetError
            self._unread += received
        found, self._unread = self._unread[:end], self._unread[end + len(mark) :]
        return found


def _number(text: str, base: int) -> int:
    try:
        if (number := int(text, base)) >= 0:
            return number
    except ValueError:
        pass
    raise NoAnswer("the answer gives no valid length")
