import fcntl
import itertools
import json
import os
import random
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

KiB, MiB = 1 << 10, 1 << 20


def content(seed, size=1000):
    return random.Random(str(seed)).randbytes(size)


def safetensors(size=64):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


def write(root, files):
    for name, data in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return Path(root)


class Folder:
    """A local repository that a test fills as it would a bucket."""

    def __init__(self, path):
        self.uri = path

    def put(self, files):
        write(self.uri, files)

    def delete(self, *names):
        for name in names:
            (self.uri / name).unlink()


def overwrite(file, data):
    """In place, as someone with the right to do so might."""
    file.chmod(0o644)
    with open(file, "r+b") as opened:
        opened.write(data)
    file.chmod(0o444)


def read(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in Path(root).rglob("*") if p.is_file()}


def reader(path):
    """A loader, whose model answers with the start of its file."""
    if (word := (path / "w").read_bytes()[:9]) == b"broken":
        raise ValueError("these weights\nare \x1b[31mbroken")
    return lambda _: word


def statuses(root):
    """Everything in a folder, the folder too, without following links."""
    found = {str(root): os.lstat(root)}
    for parent, folders, files in os.walk(root):
        paths = (os.path.join(parent, name) for name in folders + files)
        found.update((path, os.lstat(path)) for path in paths)
    return found


def fingerprint(root):
    """Changes with any write, link, rename or change of mode."""
    return {path: (s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses(root).items()}


def allocated(root):
    return sum({s.st_ino: s.st_blocks * 512 for s in statuses(root).values()}.values())


def until(condition, seconds=20):
    deadline, pause = time.monotonic() + seconds, 0.004
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return result


# Below the range from which a system picks for port 0 and for outgoing connections.
_PORTS = range(20_000, 32_768)
_next_port = itertools.cycle(random.Random().sample(_PORTS, len(_PORTS)))
_claims = os.open(f"{tempfile.gettempdir()}/modelshelf-ports-{os.getuid()}", os.O_CREAT | os.O_RDWR)


def free_port():
    """No other test gets it, in any process, even while nothing listens on it."""
    while True:
        with suppress(OSError):
            port = next(_next_port)
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            socket.create_server(("127.0.0.1", port)).close()
            return port


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_ended(pid):
    """An orphan may have nobody to reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
