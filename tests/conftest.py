import compileall
import gc
import os
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

import modelshelf
import modelshelf_sidecar
from modelshelf import Predictor
from modelshelf_sidecar.sources.s3.access import custom_endpoint
from support import forks, network
from support.clouds import Azurite, GcsEmulator, StrictGcs, connection_string
from support.containers import Builder
from support.gateway import Gateway
from support.helpers import Folder, reader
from support.relay import Relay
from support.s3 import S3Server, isolate_environment
from support.servers import TensorFlowServing, TorchServe, Triton
from support.sidecar import OFTEN, Program, Sidecar
from support.site import Hub, Site


def pytest_addoption(parser):
    parser.addoption(
        "--minio", help="MinIO's program: run the S3 tests on it, and the outside ones"
    )
    parser.addoption("--azurite", help="the program azurite-blob, for the outside tests")
    parser.addoption("--triton", help="a virtual environment with nvidia-pytriton")
    parser.addoption("--kserve", help="one with kserve, and modelshelf's dependencies")
    parser.addoption("--ray", help="one with Ray Serve, and the same")
    parser.addoption("--mlserver", help="one with MLServer and its runtimes for tables")
    parser.addoption("--mlflow", help="one with all of MLflow, for its server")
    parser.addoption("--old-sklearn", help="one with scikit-learn 1.5.2, and modelshelf")
    parser.addoption("--buildah", help="that program, with netavark in its prefix")
    parser.addoption("--nginx", help="that program, in a prefix that has all it needs")
    parser.addoption("--system", help="a tar of a system with Python, to build the images on")
    parser.addoption("--tf-serving", help="a real TensorFlow Serving, in place of the stand-in")
    parser.addoption("--no-forks", action="store_true", help="run the real command every time")
    parser.addoption("--kills", type=int, default=16, help="how long the chaos test runs")
    parser.addoption("--seed", type=int, default=1, help="for the chaos test's choices")


def pytest_configure(config):
    isolate_environment()
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Idle threads of torch would spin on the cores.
    gc.set_threshold(20_000)  # At the usual 700, collections are a tenth of importing torch.
    sys.dont_write_bytecode = False  # Each worker would rewrite each assertion in every run.
    forks.install()
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile our code anew.
        for package in modelshelf, modelshelf_sidecar:
            compileall.compile_dir(package.__path__[0], quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = item.get_closest_marker("outside") or item.get_closest_marker("not_forked")
    forks.allowed = sys.platform == "linux" and not (is_marked or item.config.option.no_forks)
    group = item.get_closest_marker("xdist_group")
    forks.ml_libraries = forks.ML_LIBRARIES if group and group.args == ("torch",) else ()
    # The SDK collects garbage when it unloads, and need not go through what earlier tests imported.
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        is_not_ours = config.option.tf_serving and "tf_serving" in item.name
        if is_not_ours and item.get_closest_marker("stops_the_server"):
            return False
        if item.get_closest_marker("outside") or item.get_closest_marker("heavy"):
            return bool(config.option.minio)
        if config.option.minio:
            on_s3 = "s3" in item.fixturenames or item.get_closest_marker("on_s3")
            return (
                on_s3
                and item.get_closest_marker("also_on_minio")
                and not item.get_closest_marker("moto_only")
            )
        return True

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = sorted(filter(wanted, items), key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(scope="session")
def s3(pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    yield from _until_the_end(S3Server(folder, pytestconfig.option.minio).start())


@pytest.fixture
def relay(s3, monkeypatch):
    relay = Relay(s3.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    custom_endpoint.cache_clear()  # for the tests that open a source in this process
    yield from _until_the_end(relay)


@pytest.fixture(scope="session")
def gcs():
    yield from _until_the_end(GcsEmulator())


@pytest.fixture
def gcs_relay(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", (relay := StrictGcs(gcs)).url)
    yield from _until_the_end(relay)


@pytest.fixture(scope="session")
def azurite(pytestconfig):
    yield from _until_the_end(Azurite(pytestconfig.option.azurite))


@pytest.fixture
def azure_relay(azurite, monkeypatch):
    relay = Relay(azurite.port)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(relay.url))
    yield from _until_the_end(relay)


@pytest.fixture
def hub():
    yield from _until_the_end(Hub())


@pytest.fixture
def hub_relay(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", (relay := Relay(hub.server_port)).url)
    yield from _until_the_end(relay)


@pytest.fixture
def site():
    yield from _until_the_end(Site())


@pytest.fixture
def authority(tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority


@pytest.fixture
def tls(authority):
    """For a server on loopback."""
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    return tls


@pytest.fixture
def secure_site(tls, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    yield from _until_the_end(Site(tls=tls))


@pytest.fixture(scope="session")
def triton(pytestconfig, tmp_path_factory):
    server = Triton(tmp_path_factory.mktemp("triton"), pytestconfig.option.triton)
    yield from _until_the_end(server.start())


@pytest.fixture(scope="session")
def torchserve(tmp_path_factory):
    yield from _until_the_end(TorchServe(tmp_path_factory.mktemp("torchserve")).start())


@pytest.fixture(scope="session")
def tf_serving(pytestconfig, tmp_path_factory):
    server = TensorFlowServing(tmp_path_factory.mktemp("tf"), pytestconfig.option.tf_serving)
    yield from _until_the_end(server.start())


@pytest.fixture
def drive(serve, attach):
    """It names `serve`, so that the predictors close while their sidecars still run."""

    def make(sidecar, server, predictor=None, **options):
        runtime = server.runtime(**options)
        return attach(sidecar, None, runtime=runtime, trust_code=True, **predictor or {})

    return make


def _until_the_end(server):
    yield server
    server.stop()


@pytest.fixture
def bucket(s3, relay):
    """Sidecars reach it through the relay, and the test's own uploads go straight there."""
    return s3.bucket()


@pytest.fixture(scope="session")
def builder(pytestconfig, tmp_path_factory):
    yield from _until_the_end(
        Builder(
            tmp_path_factory.mktemp("images"),
            pytestconfig.option.buildah,
            pytestconfig.option.system,
        )
    )


@pytest.fixture
def own_network():
    with network.own_network():
        yield


@pytest.fixture
def inner_bucket(own_network, pytestconfig, tmp_path_factory, monkeypatch):
    """On a MinIO in the test's own network."""
    server = S3Server(tmp_path_factory.mktemp("inner"), pytestconfig.option.minio).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    yield server.bucket()
    server.stop()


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
def gateway(tmp_path):
    started = []

    def start(*flags, **options):
        started.append(Gateway(flags, tmp_path / f"gateway{len(started)}", **options))
        return started[-1].start()

    yield start
    for process in started:
        process.kill()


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

    def start(env=None):
        started.append(Program(env))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def background():
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False, cancel_futures=True)
