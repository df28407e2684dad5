"""What the sidecar and a helper say on the channel that belongs to one connection."""

import socket
import struct
from enum import IntEnum

BUFFER_BYTES = 512 << 10  # shared by the two, for each connection
PING = b"?"  # on a helper's standard input, in place of a connection. It sends that back.

_HEAD = struct.Struct("<BIII")


class Kind(IntEnum):
    # From the sidecar. The helper answers all but SEND.
    OPEN = 0  # with the host's name and the Trust, as JSON
    SEND = 1  # with a request
    FILL = 2  # the buffer from `start` to `end`
    FILL_ONCE = 3  # the same, but only with what comes first
    # From the helper, with how far the buffer is filled as `end`.
    DONE = 4
    FAILED = 5  # with the fault's name. It ends the connection.


def send(
    channel: socket.socket, kind: Kind, data: bytes = b"", start: int = 0, end: int = 0
) -> None:
    channel.sendall(_HEAD.pack(kind, start, end, len(data)) + data)


def receive(channel: socket.socket) -> tuple[int, bytes, int, int]:
    """Gives what `send` was given."""
    kind, start, end, length = _HEAD.unpack(_exactly(channel, _HEAD.size))
    return kind, _exactly(channel, length), start, end


def _exactly(channel: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := channel.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data
