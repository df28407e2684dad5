"""The live page, in Chromium."""

import os
import re
import shutil
from contextlib import closing
from urllib.parse import urljoin

import pytest

from support.gateway import LOADER
from support.helpers import KiB, MiB, content, until, write
from support.sidecar import OFTEN

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("chromium")]

# Names, and so messages and log lines, that would run if they were read as HTML.
MARKUP = ["<img src=x onerror=alert(1)>", '"><script>alert(1)<\\script>&amp;']


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        program = shutil.which("chromium")
        with closing(playwright.chromium.launch(executable_path=program)) as browser:
            yield browser


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def page(browser):
    """It may only ask its own sidecar, only with GET, and must raise nothing."""
    requests, errors = [], []
    with closing(browser.new_page()) as page:
        page.on("request", lambda request: requests.append((request.method, request.url)))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message))
        page.on("console", lambda said: "Security Policy" in said.text and errors.append(said.text))
        yield page
        asked = {(method, re.split("[?#]", url)[0]) for method, url in requests}
        own = page.url.partition("#")[0]
        assert asked == {("GET", own), ("GET", urljoin(own, "v1/overview"))}
    assert not errors


def names(page):
    return page.locator("#rows td:first-child:not([colspan])")


def test_it_shows_what_the_cache_does(page, expect, serve, bucket, relay, attach, background):
    models = {f"{name}/1/w": content(name, 2 * MiB) for name in ("used", "kept", "idle")}
    bucket.put(models | {"slow/1/w": content(0, 30 * MiB), "cut/model.safetensors": "cut"})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "40MiB", *OFTEN)
    page.goto(sidecar.url)
    expect(page.locator("#rows")).to_have_text("No model has been asked for yet.")
    expect(page.locator("#health")).to_contain_text("Ask for one")
    assert page.locator("main .good").count() == 0

    predictor = attach(sidecar, memory_budget="8MiB", size_of=lambda _: 2 * MiB)
    for _ in range(7):
        predictor.predict("used", None)
    sidecar.ask("PUT", "/v1/models/kept/pin")
    sidecar.path("idle")
    sidecar.load("cut")
    gate = relay.gate_reads("slow", past=0)
    fetch = background(sidecar.path, "slow")

    expect(names(page)).to_have_text(["cut", "slow", "used", "kept", "idle"])
    states = ["Failed", "Being fetched", "In use", "Pinned", "Idle"]
    expect(page.locator("#rows td:nth-child(2)")).to_have_text(states)
    expect(page.locator("#rows td.problem")).to_have_text(sidecar.error("cut")["message"])
    expect(page.locator("#shelf > div")).to_have_text(["used", "kept", "idle", ""])
    whole = page.locator("#shelf").bounding_box()["width"]
    widths = [bar.bounding_box()["width"] / whole for bar in page.locator("#shelf > div").all()]
    assert widths == pytest.approx([0.05, 0.05, 0.05, 0.75], abs=0.005)
    expect(page.locator("#predictors")).to_contain_text("1 model, 2.0 MiB of 8.0 MiB")
    expect(page.locator("#fetches")).to_contain_text(
        re.compile(r"slow, version 1[\d.]+ MiB of 30.0")
    )
    expect(page.locator("#hit-rate")).to_have_text("85.7%in memory, of 7 requests")
    expect(page.locator("#on-disk")).to_have_text("75% needed no download")
    expect(page.locator("#health")).to_have_text("1 model has a problem: cut.")
    expect(page.locator("#failed")).to_have_text("1 request failed")
    expect(page.locator("#miss-chart rect").first).to_be_visible()
    expect(page.locator("#events")).to_contain_text("fetched 'kept' version 1 for a pin")
    expect(page.locator("#verdict")).to_contain_text("Too early to tell")

    gate.open()
    fetch.result()
    bucket.put({"more/w": content(1, 5 * MiB)})
    for name in "more", "idle":
        sidecar.path(name)
    expect(page.locator("#verdict")).to_contain_text("had to fetch an evicted model again")

    sidecar.stop()
    expect(page.get_by_role("status")).to_have_text(re.compile(r"No answer since [\d:]+: trying"))
    page.locator("#pause").click()
    page.locator("#last").scroll_into_view_if_needed()
    expect(page.get_by_role("status")).to_have_text(re.compile(r"No answer since [\d:]+: paused"))
    expect(page.get_by_role("status")).to_be_in_viewport()
    page.locator("#pause").click()
    sidecar.start()
    expect(page.get_by_role("status")).to_have_text("Live")


def test_a_model_named_like_html_stays_text(page, expect, sidecar, bucket):
    bucket.put({f"{MARKUP[0]}/w": bytes(20 * MiB), f"{MARKUP[1]}/model.safetensors": "cut"})
    for name in MARKUP:
        sidecar.load(name)
    page.goto(sidecar.url)

    expect(names(page)).to_have_text(MARKUP[::-1])
    for place in "#shelf", "#events":
        expect(page.locator(place)).to_contain_text(MARKUP[0])
    assert page.locator("main img, main script").count() == 0


def test_with_the_token_and_by_keyboard_alone(page, expect, serve, tmp_path):
    write(tmp_path, {"token": "s3cret", "models/zz/model.safetensors": "cut"})
    write(tmp_path, {f"models/m{number:02}/w": "w" for number in range(30)})
    preloads = [f"--preload={name}" for name in os.listdir(tmp_path / "models")]
    sidecar = serve("--models", tmp_path / "models", "--token-file", tmp_path / "token", *preloads)
    until(lambda: sidecar.ask("GET", "/readyz").status == 200)
    page.goto(sidecar.url)

    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That is not its token.")
    page.keyboard.type(" s3cret \n")
    expect(page.locator("#range")).to_have_text("1 to 25 of 31")
    page.reload()
    expect(page.locator("#range")).to_have_text("1 to 25 of 31")

    page.keyboard.type("/M2")
    expect(page.locator("#range")).to_have_text("1 to 10 of 10")
    for key in "Backspace", "Backspace", "Tab", "ArrowRight":
        page.keyboard.press(key)
    expect(names(page)).to_have_text(["zz"])
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#range")).to_have_text("1 to 25 of 31")
    for key in *["Tab"] * 10, "Enter":  # past the table, its six headings, First and Previous
        page.keyboard.press(key)
    expect(page.locator("#range")).to_have_text("26 to 31 of 31")
    expect(page.locator("#next")).to_be_focused()
    page.locator("#pause").press("Space")
    expect(page.get_by_role("status")).to_contain_text("Paused at")


CONTRAST = """() => {
    const light = (color) => color.match(/[\\d.]+/g).slice(0, 3)
        .map((part, i) => (part / 255) ** 2.2 * [0.2126, 0.7152, 0.0722][i])
        .reduce((a, b) => a + b);
    const behind = (e) => {
        const color = getComputedStyle(e).backgroundColor;
        return color === "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : light(color);
    };
    const ratios = [...document.querySelectorAll("header *, main *")]
        .filter((e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE))
        .map((e) => (light(getComputedStyle(e).color) + 0.05) / (behind(e) + 0.05));
    return [behind(document.body), Math.min(...ratios.map((r) => Math.max(r, 1 / r)))];
}"""


def test_light_dark_and_narrow(page, expect, sidecar, bucket):
    bucket.put({f"{name}/w": content(name, 100 * KiB) for name in ("a" * 200, "b", "c")})
    for name in "a" * 200, "absent", "b":
        sidecar.load(name)
    sidecar.ask("PUT", "/v1/models/c/pin")

    with sidecar.client.load("b"):
        page.goto(sidecar.url)
        expect(names(page)).to_have_count(3)
        for scheme, is_light in ("light", True), ("dark", False):
            page.emulate_media(color_scheme=scheme)
            ground, least_contrast = page.evaluate(CONTRAST)
            assert (ground > 0.5, least_contrast >= 4.5) == (is_light, True), least_contrast
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    edges = "cells => cells.map((cell) => cell.getBoundingClientRect().right)"
    assert max(page.locator("#rows td").evaluate_all(edges)) <= 360


def test_its_size_does_not_grow_with_twenty_thousand_models(page, expect, serve, tmp_path):
    """benchmarks/scale.py has how long it takes."""
    model = write(tmp_path, {"model/w": "w"}) / "model"
    every = [f"m{number}" for number in range(20_000)]
    config = "".join(f"\n  {name}: {model}" for name in every)
    sidecar = serve("--config", write(tmp_path, {"config": f"model:{config}"}) / "config")
    page.goto(sidecar.url)

    expect(page.locator("#range")).to_have_text("1 to 25 of 20,000")
    assert page.locator("*").count() < 600
    assert int(sidecar.ask("GET", "/v1/overview").headers["Content-Length"]) < 10 * KiB
    page.locator("#last").click()
    expect(page.locator("#range")).to_have_text("19,976 to 20,000 of 20,000")
    page.get_by_role("searchbox").fill("m19999")
    expect(names(page)).to_have_text(["m19999"])
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("m19999")
    expect(names(page)).to_have_text(["m19999"])


def test_on_the_gateway_under_its_token(page, expect, gateway, bucket, tmp_path):
    long = 175000000012345678
    bucket.put({f"busy/{long}/w": "echo".ljust(1_048_570), "bad/1/w": "fail", "calm/1/w": "echo"})
    token = write(tmp_path, {"token": "s3cret"}) / "token"
    served = gateway("--models", bucket.uri, "--token-file", token, *LOADER)
    for name in "calm", "bad", "busy", "busy", "busy":
        served.post(f"/predictions/{name}", "1", {"Authorization": "Bearer s3cret"})
    page.goto(f"http://127.0.0.1:{served.port}/ui")
    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type("s3cret\n")

    expect(names(page)).to_have_text(["bad", "busy", "calm"])
    expect(page.locator("#rows td.problem")).to_contain_text("ZeroDivisionError")
    expect(page.locator("#health")).to_contain_text("The slowest lately: busy")
    page.get_by_role("button", name="Requests").click()
    page.reload()
    first = page.locator("#rows tr:first-child td")
    expect(first).to_have_text(["busy", "In use", str(long), "1.0 MiB", "3", "0", re.compile("ms")])
    expect(page.locator("#rows td.facts").first).to_contain_text("(worker ")
