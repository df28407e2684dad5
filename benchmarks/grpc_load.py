"""Load for a gRPC server. It writes the frames itself, since grpcio's client would take a core."""

import random
import socket
import struct
import time

_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FIELDS = {
    ":method": "POST",
    ":scheme": "http",
    ":path": "/inference.GRPCInferenceService/ModelInfer",
    ":authority": "localhost",
    "content-type": "application/grpc",
    "te": "trailers",
}
_BLOCK = b"".join(
    b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
    for name, value in _FIELDS.items()
)


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def calls_a_second(port, messages, at_once=32, seconds=3):
    """Each call sends one of the messages at random. It fails unless each gets an answer."""
    streams, unread, unanswered = iter(range(1, 1 << 30, 2)), b"", set()

    def call():
        message = random.choice(messages)
        unanswered.add(stream := next(streams))
        body = struct.pack(">BI", 0, len(message)) + message
        return _frame(_HEADERS, _END_HEADERS, stream, _BLOCK) + _frame(
            _DATA, _END_STREAM, stream, body
        )

    with socket.create_connection(("127.0.0.1", port), timeout=30) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        unsent = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0)
        unsent += _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))
        unsent += b"".join(call() for _ in range(at_once))
        end, under_way, answered = time.perf_counter() + seconds, at_once, 0
        while under_way:
            link.sendall(unsent)
            received = link.recv(1 << 16)
            assert received, "the server hung up"
            unsent, unread = b"", unread + received
            while len(unread) >= (size := 9 + int.from_bytes(unread[:3], "big")):
                kind, flags, stream = struct.unpack_from(">BBI", unread, 3)
                payload, unread = unread[9:size], unread[size:]
                if kind in (_SETTINGS, _PING) and not flags & _ACK:
                    unsent += _frame(kind, _ACK, 0, payload if kind == _PING else b"")
                elif kind == _DATA:
                    unanswered.discard(stream)
                elif kind == _HEADERS and flags & _END_STREAM:
                    assert stream not in unanswered, "a call failed"
                    if time.perf_counter() < end:
                        answered, unsent = answered + 1, unsent + call()
                    else:
                        under_way -= 1
    return answered / seconds
