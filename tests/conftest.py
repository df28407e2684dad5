from concurrent.futures import ThreadPoolExecutor

import pytest

from modelshelf import Predictor
from support.helpers import Folder, reader
from support.relay import Relay
from support.s3 import S3Server, isolate_environment
from support.sidecar import OFTEN, Program, Sidecar


def pytest_addoption(parser):
    parser.addoption(
        "--minio", help="MinIO's program: run the S3 tests on it, and the outside ones"
    )
    parser.addoption("--kills", type=int, default=16, help="how long the chaos test runs")
    parser.addoption("--seed", type=int, default=1, help="for the chaos test's choices")


def pytest_configure(config):
    isolate_environment()


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("outside"):
            return bool(config.option.minio)
        if config.option.minio:
            return "s3" in item.fixturenames and not item.get_closest_marker("moto_only")
        return True

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def s3(pytestconfig, tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"), pytestconfig.option.minio).start()
    yield server
    server.stop()


@pytest.fixture
def relay(s3, monkeypatch):
    relay = Relay(s3.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    yield relay
    relay.stop()


@pytest.fixture
def bucket(s3, relay):
    """Sidecars reach it through the relay, and the test's own uploads go straight there."""
    return s3.bucket()


@pytest.fixture(params=["s3", "local"])
def repository(request, bucket, tmp_path):
    return bucket if request.param == "s3" else Folder(tmp_path / "models")


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(*flags, env=None, cache=None, wrapper=()):
        started.append(Sidecar(flags, cache or tmp_path / f"cache{len(started)}", env, wrapper))
        return started[-1].start()

    yield start
    for sidecar in started:
        sidecar.kill()
        assert "Traceback" not in sidecar.log


@pytest.fixture
def sidecar(serve, bucket):
    return serve("--models", bucket.uri, "--disk-budget", "200MiB")


@pytest.fixture
def polling(serve, bucket):
    return serve("--models", bucket.uri, *OFTEN)


@pytest.fixture
def attach():
    made = []

    def make(sidecar, loader=reader, **options):
        made.append(Predictor(sidecar=sidecar.url, loader=loader, **options))
        return made[-1]

    yield make
    for predictor in made:
        predictor.close()


@pytest.fixture
def program():
    started = []

    def start():
        started.append(Program())
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def background():
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False, cancel_futures=True)
