"""One DNS lookup for a burst of connections. A resolver drops some of many, which costs 5 s."""

import random
import socket
import threading
import time

_FOUND_SECONDS = 5  # as long as S3's own records last
_FAILED_SECONDS = 0.05


class HostName:
    def __init__(self, name: str) -> None:
        self._name, self._lock, self._until = name, threading.Lock(), 0.0
        self._found: list[tuple[socket.AddressFamily, str]] = []

    def addresses(self) -> list[str]:
        """The preferred family first, and within it in any order, which spreads the load."""
        with self._lock:
            if time.monotonic() >= self._until:
                try:
                    records = socket.getaddrinfo(self._name, None, type=socket.SOCK_STREAM)
                except (OSError, UnicodeError):
                    records = []
                self._found = [(record[0], str(record[4][0])) for record in records]
                self._until = time.monotonic() + (_FOUND_SECONDS if records else _FAILED_SECONDS)
            found = self._found
        mixed = random.sample(found, len(found))
        return [address for _, address in sorted(mixed, key=lambda one: one[0] != found[0][0])]
