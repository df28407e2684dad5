"""Stands for a cluster's DNS: it knows the addresses of the replicas that are ready."""

import socket
import struct
import threading
from socketserver import BaseRequestHandler, UDPServer

_HEAD, _A = 12, 1


class Dns(UDPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 53), _Handler)
        self.addresses, self.told = {}, set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseRequestHandler):
    def handle(self):
        query, link = self.request
        labels, at = [], _HEAD
        while length := query[at]:
            labels.append(query[at + 1 : (at := at + 1 + length)].decode())
        address = self.server.addresses.get(".".join(labels))
        record = b""
        if address and query[at + 2] == _A:
            record = struct.pack(">HHHIH", 0xC000 + _HEAD, _A, 1, 1, 4) + socket.inet_aton(address)
        head = struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        link.sendto(query[:2] + head + query[_HEAD : at + 5] + record, self.client_address)
        self.server.told.add(".".join(labels))
