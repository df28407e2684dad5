"""Models from the Hub, in a bucket and behind the gateway, beside their libraries' answers."""

import base64
import io
import wave
from pathlib import Path

import numpy
import pytest

from support.requests import arrays_in
from support.texts import best_answer, generated, published

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]

REPOS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "t5": "google-t5/t5-small",
    "qa": "distilbert/distilbert-base-cased-distilled-squad",
    "speech": "openai/whisper-tiny",
}
CONTEXT = "The shelf holds nine models. It was built in Oslo, and it is made of oak."


def test_each_answers_as_its_library_does(gateway, bucket):
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer

    folders = {}
    for name, repo in REPOS.items():
        folders[name] = folder = str(published(repo))
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            if file.suffix in (".json", ".txt", ".model") or file.name == "model.safetensors":
                bucket.put({f"{name}/1/{file.relative_to(folder)}": file.read_bytes()})
    served = gateway("--models", bucket.uri)

    def ask(name, instances, **parameters):
        body = {"instances": instances, "parameters": parameters}
        reply = served.post(f"/v1/models/{name}:predict", body)
        assert reply.status == 200, reply.json
        return reply.json["predictions"]

    texts = ["What a film!", "word " * 700]
    vectors = SentenceTransformer(folders["embed"]).encode(texts)
    assert vectors.shape == (2, 384)
    assert numpy.array(ask("embed", texts)) == pytest.approx(vectors, abs=1e-6)
    tensor = arrays_in(served.infer("embed", ("text", "BYTES", [2], texts)))["output-0"]
    assert tensor == pytest.approx(vectors, abs=1e-6)

    pairs = [["Where was it built?", text] for text in (CONTEXT, texts[0])]
    assert ask("rank", pairs) == pytest.approx(
        CrossEncoder(folders["rank"]).predict(pairs), abs=1e-5
    )

    text = "translate English to German: The house is wonderful."
    assert generated(folders["t5"], text) == "Das Haus ist wunderbar."
    assert ask("t5", [text]) == [{"generated_text": generated(folders["t5"], text)}]
    short = generated(folders["t5"], text, max_new_tokens=2)
    assert ask("t5", [text], max_new_tokens=2) == [{"generated_text": short}]

    question = {"question": "Where was it built?", "context": CONTEXT}
    assert ask("qa", [question]) == [
        pytest.approx(best_answer(folders["qa"], **question), abs=1e-5)
    ]
    far = question | {"context": "Nothing is said here. " * 200 + CONTEXT}
    assert [answer["answer"] for answer in ask("qa", [question, far])] == ["Oslo"] * 2

    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((numpy.sin(numpy.arange(8000) / 3) * 9000).astype("<i2").tobytes())
    own = transformers.pipeline("automatic-speech-recognition", model=folders["speech"])
    options = {"language": "en", "max_new_tokens": 5}
    sent = [{"b64": base64.b64encode(file.getvalue()).decode()}]
    assert ask("speech", sent, **options) == [own(file.getvalue(), **options)]
    assert served.post("/predictions/speech", b"RIFF, and no sound").status == 400
