"""A network of a test's own, as a pod has: any address and port, and no way in or out."""

import ctypes
import fcntl
import os
import socket
import struct
from contextlib import contextmanager

_NEW_NETWORK, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1


@contextmanager
def own_network():
    """For this thread, and the threads and processes that it starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        assert not libc.unshare(_NEW_NETWORK), f"{os.strerror(ctypes.get_errno())}: run as root"
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield
        finally:
            assert not libc.setns(outer.fileno(), _NEW_NETWORK)
