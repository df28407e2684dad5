"""The memory tier: its budget, its LRU, and loads that are slow or fail."""

import gc
import threading
import weakref
from itertools import accumulate

import psutil
import pytest

from modelshelf import CacheFull, InvalidModel, ModelNotReady, ModelTooLarge, Predictor
from modelshelf._models.container import container_capacity
from modelshelf._models.meter import MemoryMeter
from modelshelf._models.scheduler import Stage
from support.helpers import MiB, until, write


class Model:
    """Its file has its size, or "broken"."""

    def __init__(self, path):
        self.name, self.size = path.parent.name, int((path / "size").read_text())
        self.itself = self  # Only a collection frees it, as with many real models.

    def __call__(self, _):
        return self.size


@pytest.fixture
def models(tmp_path):
    sizes = {"a": 10, "b": 10, "c": 10, "d": 10, "double": 20, "huge": 99, "broken": "broken"}
    return write(tmp_path / "models", {f"{m}/1/size": str(size) for m, size in sizes.items()})


@pytest.fixture
def local(serve, models):
    return serve("--models", models)


@pytest.fixture
def log():
    return []


@pytest.fixture
def make(local, log, timed):
    def load(path):
        log.append(f"+{path.parent.name}")
        return Model(path)

    def make_one(preload=(), timing=None, **options):
        usual = {"memory_budget": 30, "loader": load, "size_of": lambda model: model.size}
        usual["unloader"] = lambda model: log.append(f"-{model.name}")
        if preload:
            made.append(Predictor(sidecar=local.url, preload=preload, **usual | options))
            return made[-1]
        return timed(local, timing, **usual | options)

    made = []
    yield make_one
    for predictor in made:
        predictor.close()


def loaded(predictor):
    return [model["name"] for model in predictor.stats()["loaded"]]


def test_room_is_made_before_a_load_from_the_least_recently_used(make, log):
    predictor = make()
    for name in "abcad":
        predictor.predict(name, None)
    assert log == ["+a", "+b", "+c", "-b", "+d"]

    predictor.load("double")

    own = predictor.stats()["predictor"]
    assert (loaded(predictor), own["memory"]) == (["d", "double"], {"budget": 30, "used": 30})
    assert (own["hits"], own["misses"], own["evictions"]) == (1, 5, 3)


def test_a_model_in_use_is_never_unloaded_and_a_newcomer_waits(make, log, background):
    predictor = make(memory_budget=20)
    with predictor.use("a"):
        predictor.load("b")
        with predictor.use("c"):
            assert log == ["+a", "+b", "-b", "+c"]
            with pytest.raises(ModelNotReady):
                predictor.load("d", timeout=0.2)
            waiting = background(predictor.predict, "d", None)

        assert waiting.result() == 10
        assert loaded(predictor) == ["a", "d"]


def test_a_newcomer_does_not_wait_for_ever(make):
    predictor = make(memory_budget=10, timing={"room": 0.1})

    with predictor.use("a"), pytest.raises(CacheFull, match="raise memory_budget"):
        predictor.load("b")
    assert predictor.predict("b", None) == 10


def test_a_model_over_the_budget_is_refused_and_unloaded(make, log):
    predictor = make(preload=["a"])

    with pytest.raises(ModelTooLarge, match=r"'huge' version 1 takes 99 B.*budget of 30 B"):
        predictor.load("huge")

    predictor.evict("huge")  # which ends the backoff
    with pytest.raises(ModelTooLarge):
        predictor.load("huge")

    assert (log, loaded(predictor)) == (["+a", "+huge", "-huge"], ["a"])


def test_many_threads_stay_within_the_budget_and_get_their_own_answers(make, log, background):
    predictor, names = make(preload=["a"]), ["a", "b", "c", "d"]

    def call(seed):
        for name in (names[(seed + i * i) % 4] for i in range(40)):
            with predictor.use(name) as model:
                assert model.name == name
                assert log.count(f"+{name}") == log.count(f"-{name}") + 1

    for thread in [background(call, seed) for seed in range(8)]:
        thread.result()

    assert max(accumulate(1 if event[0] == "+" else -1 for event in log)) == 3


def test_loads_are_capped_in_number(make, models, background):
    write(models, {f"m{i}/1/size": "1" for i in range(9)})
    running, at_once, go_on = set(), [], threading.Event()

    def slow(path):
        running.add(path)
        at_once.append(len(running))
        go_on.wait(60)
        running.remove(path)
        return Model(path)

    def waiting():
        return sum(turn.stage is Stage.WAITING for turn in predictor._manager._scheduler._turns)

    predictor = make(loader=slow, timing={"stalled": 0, "overdue": 60})
    loads = [background(predictor.load, f"m{i}") for i in range(9)]
    until(lambda: (len(running), waiting()) == (4, 5))

    go_on.set()
    assert [load.result() for load in loads] == [None] * 9
    assert max(at_once) == 4


def test_loads_that_wait_for_room_stop_none_that_fits(make, models, background):
    write(models, {f"big{i}/1/size": "20" for i in range(5)} | {"tiny/1/size": "1"})
    predictor = make(memory_budget=31)
    with predictor.use("double"):
        waiting = [background(predictor.load, f"big{i}") for i in range(5)]
        until(lambda: predictor.stats()["misses"] == 6)

        assert predictor.predict("tiny", None, timeout=20) == 1
        assert not any(load.done() for load in waiting)
    assert [load.result() for load in waiting] == [None] * 5


def test_loaders_may_load_other_models(make, models, background):
    write(models, {f"tuned{i}/1/size": "1" for i in range(4)})
    all_running = threading.Barrier(4)

    def load(path):
        if "tuned" in path.parent.name:
            all_running.wait(20)
            predictor.load("a", timeout=20)
        return Model(path)

    predictor = make(loader=load, timing={"stalled": 0.01})

    loads = [background(predictor.load, f"tuned{i}") for i in range(4)]
    assert [load.result() for load in loads] == [None] * 4


def test_a_failure_is_remembered_with_backoff(make, log):
    now = [0]
    predictor = make(timing={"clock": lambda: now[0]})
    cause = r"cannot load 'broken' version 1: ValueError: invalid literal"

    def tries():
        with pytest.raises(InvalidModel, match=cause) as failed:
            predictor.load("broken")
        return log.count("+broken"), type(failed.value.__cause__)

    assert tries() == (1, ValueError)
    assert max(tries()[0] for _ in range(20)) == 1
    for pause, count in (1, 2), (1, 2), (1, 3):
        now[0] += pause
        assert tries()[0] == count
    assert predictor.stats()["predictor"]["memory"]["used"] == 0


def test_the_latest_falls_back_and_a_version_by_number_does_not(make, models, local):
    write(models, {"a/2/size": "12", "a/3/size": "broken", "a/4/size": "99"})
    predictor = make()

    answer = predictor.infer("a", None)

    assert (answer.output, answer.version) == (12, 2)
    assert answer.revision == local.load("a", version=2).json["revision"]
    with pytest.raises(InvalidModel, match="version 3"):
        predictor.infer("a", None, version=3)


def test_a_fallback_ends_when_the_latest_loads_after_all(make, models):
    write(models, {"a/2/size": "12"})
    faults = [OSError("a passing fault")]

    def flaky(path):
        if faults:
            raise faults.pop()
        return Model(path)

    predictor = make(loader=flaky)
    assert predictor.infer("a", None).version == 1
    until(lambda: predictor.infer("a", None).version == 2)


def test_where_two_revisions_do_not_fit_the_old_one_serves_on(make, models):
    predictor = make(memory_budget=20, preload="double")
    write(models, {"double/2/size": "19"})

    with pytest.raises(CacheFull, match="goes on serving"):
        predictor.refresh("double")
    assert predictor.infer("double", None).version == 1


def test_an_unloader_that_fails_stops_nothing(make, caplog):
    predictor = make(memory_budget=10, unloader=lambda model: 1 / 0)

    assert [predictor.predict(name, None) for name in "ab"] == [10, 10]
    assert "the unloader failed on 'a'" in caplog.text


def test_a_failed_preload_raises_and_leaves_nothing_loaded(make, log):
    with pytest.raises(InvalidModel, match="'broken'"):
        make(preload=["a", "broken"])
    assert log.count("+a") == log.count("-a") == 1


def test_growth_is_measured_and_memory_really_goes_back(local, program):
    user = program()
    peak, sizes, left = user.do(f"""
        import psutil

        class Inflates:
            def __init__(self, path):
                self.pieces, self.itself = [b"x" * 4000 + bytes(i % 9) for i in range(10_000)], self

        rss = lambda: psutil.Process().memory_info().rss
        predictor = Predictor(sidecar={local.url!r}, loader=Inflates, memory_budget="100MiB")
        before, peak = rss(), 0
        for name in "abcdabcd":
            predictor.load(name)
            peak = max(peak, rss() - before)
        sizes = [model["bytes"] for model in predictor.stats()["loaded"]]
        predictor.close()
        answer = peak, sizes, rss() - before
    """)

    assert sizes == [pytest.approx(39 * MiB, rel=0.2)] * 2
    assert peak < 100 * MiB
    assert left < 10 * MiB


def test_a_predictor_that_is_dropped_lets_go_of_everything(local):
    predictor = Predictor(sidecar=local.url, loader=Model)
    with predictor.use("a") as model:
        watched = weakref.ref(model)
    until(lambda: local.client.stats()["predictors"])

    del predictor, model

    until(lambda: not local.client.stats()["predictors"])
    until(lambda: gc.collect() >= 0 and watched() is None)


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "4096\n"}, 4096),
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.max": "max"}, 4096),
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.max": "1024"}, 1024),
        ("5:cpu:/x\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "2048"}, 2048),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("0::/", {}, None),
    ],
)
def test_the_capacity_is_the_containers_limit(tmp_path, membership, files, limit):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)

    assert container_capacity(tmp_path).bytes == (limit or psutil.virtual_memory().total)


def test_four_workers_share_half_of_the_container(local, program, tmp_path):
    # A container of their own, since other tests' predictors share the real one.
    write(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "160"})
    workers = [program() for _ in range(4)]

    def join(worker):
        worker.do(f"""
            import functools, pathlib, modelshelf._models.meter as meter
            root = pathlib.Path({str(tmp_path)!r})
            meter.container_capacity = functools.partial(meter.container_capacity, root)
            predictor = Predictor(sidecar={local.url!r}, loader=str, size_of=lambda model: 10)
            for name in "abcd":
                predictor.load(name)
        """)

    def memory():
        return [tuple(p["memory"].values()) for p in local.client.stats()["predictors"]]

    join(workers[0])
    until(lambda: memory() == [(80, 40)])
    for worker in workers[1:]:
        join(worker)
    until(lambda: memory() == [(20, 20)] * 4)
    for worker in workers[2:]:
        worker.kill()
    until(lambda: memory() == [(40, 20)] * 2)

    workers[0].do("""
        wait, go = os.pipe()
        for loads in False, True:
            if not os.fork():
                os.close(go)
                loads and predictor.load("double")
                os.read(wait, 1)
                os._exit(0)
    """)
    until(lambda: sorted(budget for budget, _ in memory()) == [26, 26, 26, 40])


def test_collections_that_free_nothing_become_rare_until_one_does(monkeypatch):
    meter, used, garbage, collections = MemoryMeter(), 10**9, 0, []

    def collect():
        nonlocal used
        used -= garbage
        collections.append(unloads)

    monkeypatch.setattr(meter, "_in_use", lambda: used)
    monkeypatch.setattr(gc, "collect", collect)
    for unloads in range(1, 35):
        garbage = 100 * (unloads > 25)
        with meter.unloading(100, 0, tolerance=100):
            pass

    assert collections == [1, 3, 7, 15, 23, 31, 32, 33, 34]
