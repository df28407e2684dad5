import itertools
import threading
from contextlib import contextmanager

import pytest

from support.helpers import write
from support.hostile import LOADER
from support.sidecar import OFTEN


@pytest.fixture
def shelf(gateway, tmp_path):
    """Starts a gateway on models of support/hostile.py. One worker makes them all neighbours."""

    def start(models, *flags, workers=1, **options):
        folder = write(tmp_path / "models", {f"{name}/w": text for name, text in models.items()})
        flags = "--models", folder, "--workers", workers, *LOADER, *OFTEN, *flags
        served = gateway(*flags, **options)
        served.publish = lambda name, text: write(folder, {f"{name}/w": text})
        served.folder = folder
        return served

    return start


@pytest.fixture
def calling(background):
    """Keeps calling a sound model that adds 1 during a block. No call may fail."""

    @contextmanager
    def block(served, name="sound", callers=2):
        stop = threading.Event()

        def call():
            for number in itertools.count():
                is_last = stop.is_set()
                assert served.predict(name, [number]).json == {"predictions": [number + 1]}
                if is_last:
                    return
                stop.wait(0.01)

        assert served.predict(name, [0]).status == 200
        calls = [background(call) for _ in range(callers)]
        try:
            yield
        finally:
            stop.set()
        for done in calls:
            done.result(30)

    return block
