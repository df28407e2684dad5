"""A program written against a release finds all that it used."""

import pytest

from support.releases import RELEASES, Code, extract

from .interface import gateway_requests, read_interface

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("interface")]

SDK, SIDECAR = "predictor/modelshelf", "sidecar/modelshelf_sidecar"
# Changes to the first release: a file, a text in it, its replacement, and what must then be said.
BREAKS = [
    (f"{SDK}/__init__.py", '    "CacheFull",\n', "", "gone: modelshelf.CacheFull"),
    (f"{SDK}/client.py", "def unpin(", "def _unpin(", "gone: modelshelf.Client.unpin"),
    (f"{SDK}/client.py", "self, *, all", "self, *, every=0, al", "Client.models takes all="),
    (f"{SDK}/client.py", "pin(self, name: str", "pin(self, *, name: str", "name in place 1"),
    (f"{SDK}/client.py", "def stats(self", "def stats(self, x", "Client.stats now needs x"),
    (f"{SDK}/predictor.py", "code: bool = False", "code: bool = True", "default trust_code=False"),
    (f"{SDK}/servers/_ray.py", "int = 100", "int = 10", "default max_models=100"),
    (f"{SDK}/_lease.py", "self.hit:", "self._hit:", "gone: a lease has hit"),
    (f"{SDK}/cli/_parser.py", '"--wait"', '"--block"', "gone: modelshelf refresh --wait"),
    (f"{SDK}/cli/_parser.py", "client_command(_commands.stats)", "", "gone: modelshelf stats"),
    (f"{SDK}/_transport.py", "MODELSHELF_SIDECAR", "SHELF", "variable MODELSHELF_SIDECAR"),
    (f"{SDK}/gateway/_torchserve_api.py", '"POST PUT"', '"POST"', "PUT /predictions/m with 200"),
    (f"{SIDECAR}/options.py", "MODELSHELF_{", "SHELF_{", "serve reads MODELSHELF_POLL_RATE"),
    (f"{SIDECAR}/contract/errors.py", "h(InvalidModel)", "h(ModelShelfError)", "is a InvalidModel"),
    (
        f"{SIDECAR}/contract/errors.py",
        '"in_use", 409',
        '"in_use", 409; __module__ = "x"',
        "pickled",
    ),
    (f"{SIDECAR}/contract/wire.py", "    bytes_saved: int\n", "", "Stats: properties.bytes_saved"),
    (f"{SIDECAR}/contract/wire.py", "NotRequired[News]", "News", "Report now needs news"),
    (f"{SIDECAR}/web/routes.py", '"/v1/verify"', '"/v1/check"', "gone: POST /v1/verify"),
    (f"{SIDECAR}/metrics.py", '"refetches"', '"again"', "modelshelf_refetches_total"),
    (f"{SIDECAR}/metrics.py", 'By("kind"', 'By("sort"', "modelshelf_leases has kind=pin"),
]
ADDITIONS = [
    (f"{SDK}/client.py", "def stats(self", "def stats(self, y=1"),
    (f"{SDK}/client.py", "    def __enter__", "    def new(self, x): ...\n    def __enter__"),
    (
        f"{SDK}/cli/_parser.py",
        "    return parser",
        '    pull.add_argument("--x")\n    return parser',
    ),
    (f"{SIDECAR}/contract/wire.py", "    bytes_saved: int\n", "    bytes_saved: int\n    x: int\n"),
    (f"{SIDECAR}/metrics.py", '{"timed":', '{"x": 0, "timed":'),
]


def compare(earlier, later, tmp_path):
    requests = gateway_requests(earlier)
    before = read_interface(earlier, tmp_path / "earlier", requests)
    return before, read_interface(later, tmp_path / "later", requests)


def first_release(folder, changes=()):
    folder.mkdir()
    extract(RELEASES[0], folder)
    for name, old, new, *_ in changes:
        text = (folder / name).read_text()
        assert old in text, old
        (folder / name).write_text(text.replace(old, new))
    return Code(folder)


def test_all_that_was_released_is_still_there(release, today, tmp_path):
    before, now = compare(release, today, tmp_path)

    assert before.broken_by(now) == []


def test_the_comparison_finds_each_kind_of_break(tmp_path):
    broken = first_release(tmp_path / "broken", BREAKS)
    before, after = compare(first_release(tmp_path / "whole"), broken, tmp_path)

    found = "\n".join(before.broken_by(after))
    assert [said for *_, said in BREAKS if said not in found] == []


def test_the_comparison_lets_additions_pass(tmp_path):
    grown = first_release(tmp_path / "grown", ADDITIONS)
    before, after = compare(first_release(tmp_path / "whole"), grown, tmp_path)

    assert before.broken_by(after) == []
    assert len(after.broken_by(before)) >= len(ADDITIONS)


def test_a_history_that_lacks_a_release_is_a_failure(tmp_path):
    with pytest.raises(AssertionError, match="git fetch --unshallow"):
        extract("0" * 40, tmp_path)
