"""How many processes there are, what they share, and that none is left over."""

import os
import signal
import sys

import psutil
import pytest

from modelshelf._models.container import container_cores
from modelshelf.cli import _gateway
from support.helpers import MiB, has_ended, until, write
from support.models import place
from support.sidecar import run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_workers_and_their_children_end_with_the_gateway(shelf, number):
    served = shelf({"parent": "1", "spinning": "call spin"}, workers=2)
    child = served.predict("parent", [{"start": ["sleep", "600"]}]).json["predictions"][0]["child"]
    with served.send("/v1/models/spinning:predict", b'{"instances": [0]}'):
        until(lambda: any(worker.cpu_times().user > 0.2 for worker in served.workers))
        processes = [*served.workers, served.workers[0].parent(), psutil.Process(child)]

    served.process.send_signal(number)

    until(lambda: all(has_ended(process.pid) for process in processes))


def test_a_signal_to_all_processes_lets_the_calls_under_way_end(shelf, background):
    served = shelf({"m": "1"})
    pid = served.predict("m", [{}]).json["predictions"][0]["pid"]
    threads = psutil.Process(pid).num_threads()
    calls = [background(served.predict, "m", [{"sleep": 1}]) for _ in range(threads + 1)]
    until(lambda: psutil.Process(pid).num_threads() > threads + 1)

    for process in psutil.Process(pid), psutil.Process(pid).parent(), served.process:
        process.terminate()

    assert {call.result().json["predictions"][0]["pid"] for call in calls} == {pid}
    assert served.process.wait(20) == 0


def test_probes_fail_while_no_worker_can_start(gateway, tmp_path):
    code = "import os\nassert not os.path.exists(__file__ + '.broken')\nload = lambda path: len"
    write(tmp_path, {"flaky.py": code, "models/m/w": ""})
    flags = "--models", tmp_path / "models", "--loader", "flaky:load", "--workers", 1
    served = gateway(*flags, env={"PYTHONPATH": f"{tmp_path}"})
    probes = "/v2/health/live", "/v2/health/ready", "/ping", "/"

    write(tmp_path, {"flaky.py.broken": ""})
    served.workers[0].kill()

    until(lambda: {served.get(probe).status for probe in probes} == {503})
    assert "cannot import flaky:load" in served.get(probes[0]).json["error"]
    (tmp_path / "flaky.py.broken").unlink()
    until(lambda: {served.get(probe).status for probe in probes} == {200})
    assert served.predict("m", [0]).json == {"predictions": 1}


def test_thread_pools_get_their_share_of_the_cores_unless_the_operator_says(shelf):
    served = shelf({"m": "1"}, workers=2, env={"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": 7})

    def variable(name):
        return served.predict("m", [{"variable": name}]).json["predictions"][0]["variable"]

    assert variable("OMP_NUM_THREADS") == str(max(container_cores() // 2, 1))
    assert variable("MKL_NUM_THREADS") == "7"


@pytest.mark.not_forked
@pytest.mark.heavy
def test_workers_share_their_libraries_and_the_gateway_imports_none(gateway, tmp_path):
    import joblib
    from sklearn.linear_model import LinearRegression

    for name in "ab":
        model = LinearRegression().fit([[0], [1]], [0, 2])
        joblib.dump(model, place(tmp_path / f"models/{name}/model.joblib"))
    served = gateway("--models", tmp_path / "models", "--trust-code", "--workers", 2)

    for name in "ab":
        assert served.predict(name, [[2]]).json == {"predictions": [pytest.approx(4)]}

    def has_scipy(process):
        return any("/scipy/" in mapped.path for mapped in process.memory_maps())

    assert [has_scipy(worker) for worker in served.workers] == [True, True]
    assert all(worker.memory_full_info().uss < 40 * MiB for worker in served.workers)
    assert not has_scipy(psutil.Process(served.process.pid))


@pytest.mark.parametrize(
    ("cores", "memory", "budget", "device", "workers"),
    [
        (8, 16 << 30, None, "cpu", 8),
        (64, 4 << 30, None, "cpu", 6),
        (64, 4 << 30, "3GiB", "cpu", 2),
        (8, 512 << 20, None, "cpu", 1),
        (8, 16 << 30, None, "cuda", 1),
    ],
)
def test_the_usual_number_of_workers(monkeypatch, cores, memory, budget, device, workers):
    capacity = _gateway.container_capacity()._replace(bytes=memory)
    monkeypatch.setattr(_gateway, "container_cores", lambda: cores)
    monkeypatch.setattr(_gateway, "container_capacity", lambda: capacity)

    assert _gateway._usual_workers(budget, device) == workers


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "50000 100000\n"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/box",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files):
    assert container_cores(tmp_path) == len(os.sched_getaffinity(0))
    assert container_cores(write(tmp_path, files)) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--workers two", "not a whole number"),
        ("--workers 1000", "from 0 to 256"),
        ("--workers 0 --call-timeout 5s", "--call-timeout needs other processes"),
        (f"--workers 0 --environment old={sys.executable}", "--environment needs other processes"),
        ("--environment old", "NAME=PYTHON"),
        ("--environment old=/no/such/python", "has no Python at /no/such/python"),
        ("--idle-timeout soon", "--idle-timeout"),
    ],
)
def test_a_mistaken_flag_is_refused_by_name(tmp_path, flags, words):
    done = run("gateway", "--models", tmp_path, "--cache-dir", tmp_path / ".c", *flags.split())

    assert (done.returncode != 0, "Traceback" in done.stderr) == (True, False)
    assert words in done.stderr


@pytest.mark.not_forked
def test_a_fork_that_fails_is_noticed_at_once(tmp_path):
    no_forks = "import os\ndef fork(): raise OSError(11, 'no more processes')\nos.fork = fork"
    env = {"PYTHONPATH": write(tmp_path / "site", {"sitecustomize.py": no_forks})}

    done = run("gateway", "--models", tmp_path / "site", "--cache-dir", tmp_path / "c", env=env)

    assert "cannot fork a worker: no more processes" in done.stderr
    assert "check the limits of the container" in done.stderr
