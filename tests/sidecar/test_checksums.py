"""The checksums that users put among a model's files."""

import hashlib

import pytest

from modelshelf import ChecksumMismatch, InvalidModel
from modelshelf_sidecar.checksums import declared
from support.helpers import read, until, write
from support.sidecar import OFTEN, run

SHA, MD5 = hashlib.sha256(b"right").hexdigest(), hashlib.md5(b"right").hexdigest()


def agent(*keys):
    parameters = "".join(f'parameters {{ key: "{key}", value: "{MD5}" }}\n' for key in keys)
    return (
        f'name: "m"\nmodel_repository_agents {{ agents [ {{ name: "checksum"\n{parameters}}} ] }}'
    )


DECLARATIONS = {
    "config.pbtxt": (agent("MD5:1/w"), "md5"),
    "SHA256SUMS": (f"{SHA}  1/w\n", "sha256"),
    "1/SHA256SUMS": (f"{SHA}  w\n", "sha256"),
}


@pytest.mark.parametrize("origin", DECLARATIONS)
def test_they_are_enforced_on_every_source_and_the_status_says_so(repository, serve, origin):
    text, algorithm = DECLARATIONS[origin]
    repository.put({"m/1/w": "wrong", f"m/{origin}": text})
    sidecar = serve("--models", repository.uri)

    refused = sidecar.load("m")
    assert refused.refusal == (422, "checksum_mismatch")
    assert f"'1/w' has the {algorithm.upper()}" in refused.message
    assert f"{origin!r} says" in sidecar.error("m")["message"]
    assert (sidecar.leftovers(), sidecar.client.stats()["disk"]["reserved"]) == ([], 0)

    repository.put({"m/1/w": "right"})
    assert (sidecar.path("m") / "w").read_bytes() == b"right"
    assert ("1/w", origin, algorithm) in sidecar.checked("m")
    shown = run("status", "m", "--sidecar", sidecar.url).stdout
    assert f"1 file against {origin} ({algorithm})" in shown


def test_a_new_version_that_fails_them_leaves_the_old_one(repository, serve):
    repository.put({"m/1/w": "right", "m/2/SHA256SUMS": f"{SHA}  w"})
    sidecar = serve("--models", repository.uri, *OFTEN)
    assert sidecar.load("m").json["version"] == 1
    assert "'2/w', which is missing" in sidecar.error("m")["message"]

    repository.put({"m/2/w": "wrong"})
    until(lambda: "'2/w' has the SHA256" in sidecar.error("m")["message"])
    assert sidecar.load("m").json["version"] == 1
    with pytest.raises(ChecksumMismatch):
        sidecar.client.load("m", version=2)

    repository.put({"m/2/w": "right"})
    until(lambda: sidecar.load("m").json["version"] == 2)


@pytest.mark.parametrize("found_by", ["poll", "refresh", "verify"])
def test_a_local_file_that_goes_bad_is_handed_out_no_more(serve, tmp_path, attach, found_by):
    model = write(tmp_path / "m", {"w": "right", "SHA256SUMS": f"{SHA}  w"})
    sidecar = serve("--model", f"m={model}", *(OFTEN if found_by == "poll" else ()))
    (predictor := attach(sidecar)).load("m")

    write(model, {"w": "wrong"})
    if found_by != "poll":
        told = run(found_by, "m", "--sidecar", sidecar.url)
        assert (told.returncode, "'w' has the SHA256" in told.stdout + told.stderr) == (5, True)

    until(lambda: sidecar.load("m").status == 422)
    assert predictor.predict("m", None) == b"right"


def test_a_model_without_any_says_that_too(serve, tmp_path):
    sidecar = serve("--model", f"m={write(tmp_path / 'm', {'w': 'w', 'config.pbtxt': '{{{'})}")

    assert read(sidecar.path("m"))["w"] == b"w"
    assert "none checked" in run("status", "m", "--sidecar", sidecar.url).stdout


@pytest.fixture
def claimed(tmp_path):
    def claims(origin, text, *more_paths):
        paths = {origin, "1/w", "1/sub/a b", *more_paths}
        locate = write(tmp_path, {origin: text}).joinpath
        found = declared.claims(declared.Contents(paths, "1", locate, {"docs", "LATEST"}))
        return [(claim.path, claim.digest) for claim in found]

    return claims


@pytest.mark.parametrize(
    "text",
    [
        "{sha}  w\n{sha}  sub/a b\n",
        "{sha} *w\r\n{sha} *sub\\a b\r\n\r\n",
        "\ufeff{SHA} w\r{SHA}\tsub/a b  ",
        "# made by the build\n\n  {sha}  ./w\n{sha}  .\\sub\\a b",
        "SHA256 (w) = {sha}\nSHA2-256(sub/a b)= {sha}",
        "sha256:{sha}  w\n\\{sha}  sub/a b",
        "{sha}  1/w\n{sha}  1/sub/a b",
        "{sha}  /home/ci/out/w\n{sha}  /home/ci/out/sub/a b",
        "{sha}  C:\\out\\w\n{sha}  C:\\out\\sub\\a b",
        "{sha}  ./SHA256SUMS\n{sha}  ./w\n{sha}  ./.git/HEAD\n{sha}  ./sub/a b\n{sha}  w",
        "{sha}  SHA256SUMS.sig\n{sha}  w\n{sha}  sub/a b",
        "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n{sha}  w\n"
        "-----BEGIN PGP SIGNATURE-----\n\nabc=\n-----END PGP SIGNATURE-----\n{sha}  sub/a b",
    ],
)
def test_sha256sums_as_people_write_it(claimed, text):
    found = claimed("1/SHA256SUMS", text.format(sha=SHA, SHA=SHA.upper()))

    assert found == [("1/w", SHA), ("1/sub/a b", SHA)]


def test_names_that_sha256sum_escapes_and_other_names_for_the_list(claimed):
    assert claimed("1/sha256sums.txt", f"\\{SHA}  a\\\\b\\nc", "1/a\\b\nc") == [("1/a\\b\nc", SHA)]


def test_an_accent_as_macos_spells_it(claimed):
    assert claimed("1/SHA256SUMS", f"{SHA}  cafe\u0301", "1/caf\xe9") == [("1/caf\xe9", SHA)]


def test_a_list_beside_the_versions_is_read_for_this_version_alone(claimed):
    others = f"{SHA}  2/w\n{SHA}  docs/card.md\n{SHA}  LATEST\n"

    assert claimed("SHA256SUMS", f"{others}{SHA}  1/w") == [("1/w", SHA)]
    assert claimed("SHA256SUMS", f"{SHA}  2/notes", "notes") == []
    assert claimed("SHA256SUMS", f"{SHA}  m/2/w\n{SHA}  m/1/w") == [("1/w", SHA)]
    assert claimed("SHA256SUMS", f"{SHA}  /builds/1235/m/2/w") == []
    for path in ("/builds/1235/m/1/w", "runs/42/1/w", "v1/w", "001/w"):
        assert claimed("SHA256SUMS", f"{SHA}  {path}") == [("1/w", SHA)]


@pytest.mark.parametrize(
    "text",
    [
        agent("MD5:1/w", "MD5:2/w"),
        agent("md5:./1/w").replace(MD5, MD5.upper()).replace("\n", "\r\n"),
        "\ufeff" + agent("MD5:m/1/w"),
        agent("MD5:1\\\\w"),
        f"agents: < parameters: [ {{ value: '{MD5[:9]}' '{MD5[9:]}'; key: 'MD5:\\061/w' }} ] >",
        f'parameters {{ key: "MD5:1/w" value: {{ string_value: "{MD5}" }} }}',
        '# parameters { key: "MD5:1/old" value: "0" }\nlabel: "# } {"\n' + agent("MD5:1/w"),
    ],
)
def test_config_pbtxt_as_people_write_it(claimed, text):
    assert claimed("config.pbtxt", text) == [("1/w", MD5)]


@pytest.mark.parametrize(
    ("origin", "text", "cause"),
    [
        ("1/SHA256SUMS", f"{SHA}  w\n{MD5}  w", "line 2 is not 64 hexadecimal digits"),
        ("1/SHA256SUMS", "", "it has none"),
        ("config.pbtxt", agent("SHA256:1/w"), "has the key 'SHA256:1/w'"),
        ("1/SHA256SUMS", SHA, "and then a file's name"),
        ("1/SHA256SUMS", f"{SHA}  w".encode("utf-16"), "not UTF-8"),
        ("1/SHA256SUMS", f"{SHA}  w\n{SHA}  W", "'1/W', which is missing"),
        ("1/SHA256SUMS", f"{SHA}  w\n{SHA}  ../../etc/passwd", "which is missing"),
        ("SHA256SUMS", f"{SHA}  w", "path from the folder that holds"),
        ("SHA256SUMS", bytes(declared.MAX_BYTES + 1), "over 32 MiB"),
        ("config.pbtxt", agent("MD5:1/w").replace(MD5, "todo"), "32 hexadecimal digits"),
        ("config.pbtxt", agent("MD5:1/w")[:-1], "before its last bracket"),
        ("config.pbtxt", agent("MD5:1/w").replace('w"', "w"), "line 3 has a stray"),
        ("config.pbtxt", agent("MD5:1/model.onnx"), "which is missing"),
        ("config.pbtxt", "# MD5:\n" + "a {" * 100_000, "nests deeper than 100"),
    ],
    ids=lambda value: str(value[-24:]),
)
def test_what_cannot_be_enforced_is_never_passed_over(claimed, origin, text, cause):
    with pytest.raises(InvalidModel, match=cause):
        claimed(origin, text)
