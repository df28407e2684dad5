"""One file at an http:// or https:// address."""

import base64
import gzip
import subprocess
import sys
import zlib

import pytest

from modelshelf import BadRequest, Predictor
from modelshelf_sidecar.contract.locations import parse_location, with_secrets
from support.archives import tar
from support.helpers import MiB, accepts, content, free_port, read, until, write
from support.relay import Relay
from support.sidecar import run
from support.site import Site

WEIGHTS = content("weights", 5 * MiB)


@pytest.fixture
def sites():
    made = []
    yield lambda data=b"", **manners: (made.append(_site(data, manners)), made[-1])[1]
    for site in made:
        site.stop()


def _site(data, manners):
    vars(site := Site(data)).update(manners)
    return site


def encoded(encoding):
    return {"headers": {"Content-Encoding": encoding}}


def serving(serve, addresses, *flags, **options):
    return serve(*(f"--model={name}={uri}" for name, uri in addresses.items()), *flags, **options)


def test_servers_of_all_manners(serve, sites):
    halves = gzip.compress(WEIGHTS[:MiB], 1) + gzip.compress(WEIGHTS[MiB:], 1)
    all_sites = {
        "no-ranges": sites(WEIGHTS, has_ranges=False, cuts=2),
        "no-etag": sites(WEIGHTS, has_etag=False, cuts=1),
        "no-length": sites(WEIGHTS, has_ranges=False, framing="chunks", cuts=2),
        "ends-by-closing": sites(WEIGHTS, has_ranges=False, framing="close"),
        "gzip": sites(halves, framing="close", cuts=1, **encoded("GZIP")),
        "deflate": sites(zlib.compress(WEIGHTS, 1), **encoded("deflate")),
    }
    sidecar = serving(serve, {name: f"{site.url}/model.onnx" for name, site in all_sites.items()})

    for name in all_sites:
        loaded = sidecar.load(name).json
        assert (name, sidecar.path(name).read_bytes(), loaded["bytes"]) == (name, WEIGHTS, 5 * MiB)
    assert sidecar.allocated() <= (used := sidecar.client.stats()["disk"]["used"]) < 31 * MiB
    assert sidecar.restart().client.stats()["disk"]["used"] == used
    assert all(sidecar.load(name).json["hit"] for name in all_sites)
    assert not sidecar.client.refresh("gzip")["changed"]


def test_pythons_own_server(serve, tmp_path):
    folder, port = write(tmp_path / "site", {"my model.onnx": WEIGHTS, "sub/x": "x"}), free_port()
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: accepts(port))
            paths = {"m": "my model.onnx", "folder": "sub", "none": "none.onnx"}
            sidecar = serving(serve, {n: f"HTTP://127.0.0.1:{port}/{p}" for n, p in paths.items()})

            assert read(sidecar.path("m").parent) == {"my model.onnx": WEIGHTS}
            assert "is a web page" in sidecar.load("folder").message
            assert sidecar.load("none").refusal == (404, "not_found")
        finally:
            server.kill()


def test_an_unknown_size_stays_in_the_budget_and_evicts_little(serve, sites):
    unsized = {"has_ranges": False, "framing": "chunks"}
    all_sites = {name: sites(content(name, 3 * MiB), **unsized) for name in "abcd"}
    all_sites["bomb"] = sites(gzip.compress(bytes(200 * MiB), 1), **encoded("gzip"))
    addresses = {name: f"{site.url}/m.onnx" for name, site in all_sites.items()}
    sidecar = serving(serve, addresses, "--disk-budget", "11MiB")

    for name in "abcd":
        assert sidecar.path(name).read_bytes() == content(name, 3 * MiB)
    assert sidecar.cached() == {"b", "c", "d"}

    assert sidecar.load("bomb").refusal == (507, "too_large")
    until(sidecar.is_tidy)
    sidecar.path("a")
    assert sidecar.load("bomb").refusal == (507, "too_large")
    assert "a" in sidecar.cached()


def test_without_a_validator_only_a_refresh_fetches_again(serve, sites):
    site = sites(b"old", has_etag=False)
    sidecar = serving(
        serve, {"m": f"{site.url}/m.onnx"}, "--refresh-interval", "50ms", "--poll-rate", "99"
    )
    sidecar.path("m")
    site.data = b"new"
    sidecar.let_poll(3)

    assert sidecar.path("m").read_bytes() == b"old"
    assert sidecar.client.refresh("m")["changed"]
    sidecar.let_poll(3)
    assert (sidecar.path("m").read_bytes(), sidecar.client.stats()["fetches"]) == (b"new", 2)


def test_a_login_goes_to_its_own_host_alone(serve, sites):
    storage, front = sites(tar({"w": WEIGHTS}, "w")), sites()
    storage.headers = {"Content-Disposition": 'attachment; filename="../../model.tar"'}
    places = {"/get?id=7": "moved é", "/moved%20%E9": f"{storage.url}/blob?sig=secret"}
    front.answer = lambda request: (307, {"Location": places[request.target]}, b"moved")
    sidecar = serving(serve, {"m": front.url.replace("//", "//me:se%2Fcret@") + "/get?id=7"})

    assert read(sidecar.path("m")) == {"w": WEIGHTS}
    login = f"Basic {base64.b64encode(b'me:se/cret').decode()}"
    assert {request.headers.get("authorization") for request in front.requests} == {login}
    assert "uthorization" not in str(storage.requests)
    assert "cret" not in sidecar.log + str(read(sidecar.cache / "snapshots").keys())


def test_what_cannot_be_followed_or_decoded_says_why(serve, sites, secure_site):
    def redirecting(site, location):
        site.answer = lambda _: (302, {"Location": location}, b"")
        return site

    refusals = {
        "redirects more than 10 times": redirecting(sites(), "/again"),
        "redirects to no web address": redirecting(sites(), "file:///etc/passwd"),
        "from https:// to http://": redirecting(secure_site, sites(b"w").url),
        "Content-Encoding 'br'": sites(b"w", **encoded("br")),
        "is a web page": sites(b"\xef\xbb\xbf<!-- down -->", headers={"Content-Type": "text/html"}),
        "is an empty file": sites(b"", has_ranges=False, framing="chunks"),
        "asks for 300 s more of rest": sites(answer=lambda _: (429, {"Retry-After": "300"}, b"")),
    }
    sidecar = serving(
        serve, {i: f"{s.url}/m.onnx?sig=secret" for i, s in enumerate(refusals.values())}
    )

    for name, cause in enumerate(refusals):
        assert cause in (message := sidecar.load(str(name)).message)
        assert "secret" not in message


def test_a_redirect_that_moves_is_followed_at_once(serve, sites):
    front, old, new = sites(), sites(b"old"), sites(b"new")
    sidecar = serving(serve, {"m": f"{front.url}/latest.onnx"})

    for site in (old, new):
        front.answer = lambda _, url=site.url: (302, {"Location": url}, b"")
        assert sidecar.client.refresh("m")["changed"]
        assert sidecar.path("m").read_bytes() == site.data


def test_a_certificate_must_be_trusted(secure_site):
    secure_site.data, address = b"w", f"{secure_site.url}/m.onnx"
    untrusting = run("check", address, env={"REQUESTS_CA_BUNDLE": None})

    assert "is not trusted for that host" in untrusting.stdout
    assert run("check", address).returncode == 0


def test_proxies(serve, site, secure_site):
    site.data = secure_site.data = WEIGHTS
    plain, tunnel = Relay(site.server_port), Relay(secure_site.server_port)
    env = {"HTTP_PROXY": plain.url, "HTTPS_PROXY": tunnel.url, "NO_PROXY": None, "no_proxy": None}
    try:
        sidecar = serving(serve, {"a": f"{site.url}/a.pt", "b": f"{secure_site.url}/b.pt"}, env=env)

        assert sidecar.path("a").read_bytes() == sidecar.path("b").read_bytes() == WEIGHTS
        assert {request.target for request in plain.requests} == {f"{site.url}/a.pt"}
        assert {request.method for request in tunnel.requests} == {"CONNECT"}
        assert (
            plain.url
            not in run("check", f"{site.url}/a.pt", env=env | {"NO_PROXY": "a, 127.0.0.0/8"}).stdout
        )
    finally:
        plain.stop()
        tunnel.stop()


def test_a_renewed_signature_finds_the_cached_model(site, tmp_path, monkeypatch):
    site.data = b"w"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for signature in "12":
        models = {"m": f"{site.url}/m.onnx?X-Amz-Date={signature}&X-Amz-Signature={signature}"}
        with Predictor(models=models, loader=lambda path: lambda _: path.read_bytes()) as predictor:
            assert predictor.predict("m", None) == b"w"

    assert {request.query["X-Amz-Signature"] for request in site.requests} == {"1"}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("m.onnx?sv=1&se=1&sp=r&sig=a", "m.onnx?sv=2&se=2&sp=r&sig=b", True),
        ("m.onnx?Expires=1&Signature=a&Key-Pair-Id=k", "m.onnx#part", True),
        ("m.onnx?X-Goog-Date=1&X-Goog-Signature=a", "m.onnx?token=t", True),
        ("get?id=1&sig=a", "get?id=2&sig=a", False),
        ("m.onnx?versionId=1&X-Amz-Signature=a", "m.onnx?versionId=2&X-Amz-Signature=a", False),
        ("get?token=1", "get?token=2", False),
        ("get.ashx?token=1", "get.ashx?token=2", False),
        ("get?sku=1&sig=a", "get?sku=2&sig=a", False),
        ("m.onnx?sv=1", "m.onnx?sv=2", False),
    ],
)
def test_only_a_signature_is_left_out_of_the_key(one, other, same):
    first, second = (
        parse_location(f"https://u:p@host/{one}"),
        parse_location(f"https://HOST:443/{other}"),
    )

    assert (first.identity == second.identity) == same
    assert parse_location(with_secrets(first)) == first
    assert "u:p" not in f"{first}{first!r}{first.identity}"


@pytest.mark.parametrize("address", ["https://host/models", "hf://org/repo"])
def test_one_model_is_no_repository(address):
    with pytest.raises(BadRequest, match=f"name it with --model NAME={address}"):
        Predictor(models=address)
