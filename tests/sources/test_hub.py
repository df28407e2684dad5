"""The Hugging Face Hub: the real one, and a stand-in whose branches move and whose gates shut."""

from collections import Counter
from heapq import heappop, heappush

import pytest

from modelshelf import InvalidModel
from modelshelf_sidecar.contract.locations import HubLocation, parse_location
from modelshelf_sidecar.sources import open_source
from modelshelf_sidecar.sources.http.rate_limits import poll_pause
from modelshelf_sidecar.sources.hub.weights import one_set
from support.helpers import MiB, content, read, safetensors, until, write
from support.relay import FLIP, Answer
from support.sidecar import OFTEN, run

MODEL = {"config.json": b"{}", "model.safetensors": safetensors(5 * MiB), "1/notes.txt": b"n"}


@pytest.mark.outside
def test_the_real_hub(serve):
    sidecar = serve("--model", "m=hf://timm/resnet18.a1_in1k")
    files = read(sidecar.path("m"))

    assert {"config.json", "model.safetensors"} <= files.keys()
    hashes = {(file, algorithm) for file, _, algorithm in sidecar.checked("m")}
    assert hashes == {(f, "sha256" if f == "model.safetensors" else "sha1") for f in files}
    assert not sidecar.client.refresh("m")["changed"]


def test_a_branch_is_followed_and_a_commit_is_not(hub, hub_relay, serve):
    hub.page_size = 2
    first = hub.put(MODEL | {"pytorch_model.bin": content(1)})
    hub.put({"w": b"pr"}, "refs/pr/1")
    models = {"m": hub.uri, "pinned": f"{hub.uri}@{first}", "pr": f"{hub.uri}@refs/pr/1"}
    sidecar = serve(
        *(f"--model={n}={uri}" for n, uri in models.items()), *OFTEN, "--ready-file", "OK"
    )

    assert read(sidecar.path("m")) == read(sidecar.path("pinned")) == MODEL
    assert read(sidecar.path("pr")) == {"w": b"pr"}
    hub.put({"pytorch_model.bin": content(2)})
    assert not sidecar.client.refresh("m")["changed"]

    hub.put({"config.json": b"[]"})
    until(lambda: read(sidecar.path("m")) == MODEL | {"config.json": b"[]"})
    assert read(sidecar.path("pinned")) == MODEL
    assert sidecar.client.stats()["bytes_fetched"] < 6 * MiB

    del hub.branches["main"]
    until(lambda: "there is no model at" in sidecar.error("m")["message"])
    assert sidecar.load("m").json["hit"]


def test_a_changed_byte_is_never_served(hub, hub_relay, serve):
    hub.put(MODEL)
    hub_relay.fault = lambda request: FLIP if request.target.endswith("config.json") else None
    refused = serve("--model", f"m={hub.uri}").load("m")

    assert refused.refusal == (422, "checksum_mismatch")
    assert "'config.json' differs from its Hub hash" in refused.message


def test_a_gated_repo_and_its_token(hub, hub_relay, serve, tmp_path):
    hub.put(MODEL)
    hub.gated_for_all_but = "hf_secret"
    sidecar = serve("--model", f"m={hub.uri}", env={"HF_TOKEN_PATH": tmp_path / "token"})
    refused = sidecar.load("m")

    assert refused.refusal == (502, "upstream_denied")
    assert f"ask for access at {hub_relay.url}/{hub.repo}, and set HF_TOKEN" in refused.message
    write(tmp_path, {"token": "\ufeffhf_secret\r\n"})
    assert read(sidecar.path("m")) == MODEL
    assert hub.storage.requests
    assert "hf_secret" not in str(hub.storage.requests) + sidecar.log

    hub.put({"model.safetensors": None})
    assert "is gated" in run("check", hub.uri, env={"HF_TOKEN": "another"}).stdout
    assert "set HF_TOKEN if it is private" in run("check", "hf://acme/typo").stdout


def test_a_rate_limit_is_obeyed(hub, hub_relay, serve):
    hub.put(MODEL)
    limits = [Answer(429, headers={"RateLimit": f'"api";r=0;t={t}'}) for t in (200, 1)]
    hub_relay.fault = lambda _: limits.pop() if len(limits) == 2 else None
    sidecar = serve("--model", f"m={hub.uri}", "--refresh-interval", "0")
    assert read(sidecar.path("m")) == MODEL

    hub_relay.fault = lambda _: limits.pop()
    before = len(hub_relay.requests)
    for _ in range(2):
        assert "limits the rate" in sidecar.ask("POST", "/v1/models/m/refresh").message
    assert len(hub_relay.requests) == before + 1


def test_polls_leave_half_of_the_quota_to_loads(hub, hub_relay, serve, tmp_path):
    hub.put({"w": b"w"})
    hub.put({"w": b"cold"}, "cold")
    models = {"m": hub.uri, "cold": f"{hub.uri}@cold", "local": write(tmp_path / "m", {"w": "w"})}
    sidecar = serve(*(f"--model={name}={uri}" for name, uri in models.items()), *OFTEN)
    sidecar.path("m"), sidecar.path("local")

    hub.api_calls, hub.quota = 250, 500
    until(lambda: hub.api_calls > 250)
    sidecar.let_poll(8)  # Another host's polls go on.

    assert hub.api_calls <= 253  # Some may have been under way.
    assert read(sidecar.path("cold")) == {"w": b"cold"}


@pytest.mark.parametrize(("sidecars", "allowed"), [(1, 500), (20, 500), (1, None)])
def test_polls_are_spread_over_the_quotas_window(sidecars, allowed):
    left, times, due = 500, [], [0.0] * sidecars
    while (now := heappop(due)) < 299:
        left -= 1
        times.append(now)
        heappush(due, now + poll_pause(left, round(300 - now), allowed))

    assert left >= (250 - sidecars if allowed else 10)
    assert sidecars > 1 or min(Counter(at // 100 for at in times).values()) > 70


def test_the_ranges_of_a_file_share_one_redirect_until_that_expires(hub, hub_relay, serve):
    hub.put({"w": content(1, 5 * MiB)})
    sidecar = serve("--model", f"m={hub.uri}")

    def redirects_in_a_fetch():
        hub.requests.clear()
        assert read(sidecar.path("m")) == {"w": content(1, 5 * MiB)}
        sidecar.client.evict("m")
        return sum("/resolve/" in request.target for request in hub.requests)

    assert (redirects_in_a_fetch(), len(hub.storage.requests)) == (1, 3)
    assert redirects_in_a_fetch() == 0
    usual, expired = hub.storage.answer, [(403, {}, b"")]
    hub.storage.answer = lambda request: expired.pop() if expired else usual(request)
    assert redirects_in_a_fetch() in (1, 2)


def test_a_web_address_on_the_hub_shares_its_redirect_too(hub, serve):
    hub.put({"m.bin": content(1, 5 * MiB)})
    sidecar = serve("--model", f"m={hub.url}/{hub.repo}/resolve/main/m.bin")

    assert sidecar.path("m").read_bytes() == content(1, 5 * MiB)
    assert (len(hub.requests), len(hub.storage.requests)) == (1 + 1, 1 + 3)


def test_a_mirror_that_ignores_ranges(hub, hub_relay, serve):
    hub.put(MODEL)
    hub.has_ranges, hub.storage.cuts = False, 1
    sidecar = serve("--model", f"m={hub.uri}")

    assert read(sidecar.path("m")) == MODEL
    assert len(hub.storage.requests) <= 3 + 2  # Each range once, and then the whole and its rest.


def test_the_tokens_older_variable(hub, hub_relay, monkeypatch):
    hub.put(MODEL)
    hub.gated_for_all_but = "hf_secret"
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", "hf_secret")
    source = open_source(parse_location(hub.uri))

    assert {file.path for file in source.walk()} == MODEL.keys()
    assert source.facts().identity == "the token in HUGGING_FACE_HUB_TOKEN"
    monkeypatch.setenv("HF_TOKEN", "another")
    assert source.facts().identity == "the token in HF_TOKEN"


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        (
            "model.safetensors 1_Pooling/config.json 2_Dense/pytorch_model.bin vocab.txt",
            "pytorch_model.bin tf_model.h5 rust_model.ot flax_model.msgpack 64.tflite "
            "onnx/model.onnx onnx/config.json openvino/openvino_model.bin "
            "openvino/openvino_model.xml coreml/m.mlpackage/Data/weight.bin training_args.bin",
        ),
        (
            "model-00001-of-00002.safetensors model-00002-of-00002.safetensors "
            "model.safetensors.index.json tokenizer.model",
            "consolidated.safetensors pytorch_model-00001-of-00001.bin "
            "pytorch_model.bin.index.json original/consolidated.00.pth original/params.json",
        ),
        ("pytorch_model.bin", "tf_model.h5 checkpoint-500/model.safetensors optimizer.pt"),
        ("model.safetensors sparse_linear.pt model_head.pkl", "model.pt model.fp16.safetensors"),
        ("adapter_model.safetensors", "adapter_model.bin"),
        (
            "onnx/model.onnx onnx/model.onnx_data config.json",
            "onnx/model_quantized.onnx onnx/model_q4f16.onnx onnx/model_fp16.onnx_data "
            "onnx/model_qint8_avx512.onnx onnx/model_O3.onnx",
        ),
        (
            "model_index.json unet/diffusion_pytorch_model.safetensors vae/config.json",
            "v1-5.safetensors v1-5.ckpt unet/diffusion_pytorch_model.fp16.safetensors "
            "unet/diffusion_pytorch_model.bin unet/model.onnx",
        ),
        ("q-00001-of-00002.gguf q-00002-of-00002.gguf mmproj-f16.gguf", ""),
        ("model.joblib README.md", ""),
        ("model.onnx voices/af.pt", ""),
        ("m.gguf stats.pt", ""),
        ("yolo.pt", "yolo.onnx"),
        ("pytorch_model.bin adapter_model.safetensors", ""),
        ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.fp16.safetensors"),
    ],
)
def test_one_set_of_weights(kept, dropped):
    assert one_set([*kept.split(), *dropped.split()]) == kept.split()


def test_which_quantization_is_not_ours_to_guess():
    with pytest.raises(InvalidModel, match="choose one with `include`"):
        one_set(["m.Q4_K_M.gguf", "m.Q8_0.gguf"])


@pytest.mark.parametrize(
    ("address", "revision"),
    [("HF://a/b.c/", "main"), ("hf://a/b.c:v1", "v1"), ("hf://a/b.c@refs%2Fpr%2F1/", "refs/pr/1")],
)
def test_addresses(address, revision):
    assert parse_location(address) == HubLocation("a/b.c", revision)
    assert parse_location(str(parse_location(address))) == parse_location(address)
