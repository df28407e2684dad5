"""Tiny models for texts, images and sound, through the gateway, beside their libraries' answers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from support.gateway import Gateway
from support.helpers import write
from support.requests import arrays_in
from support.sidecar import run
from support.texts import best_answer, close_to, generated, save_tiny, save_tiny_bert

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore")]

TEXTS, LONG = ["what a film !", "film"], "a film ! " * 300
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    gateway = Gateway(("--models", models), tmp_path_factory.mktemp("gateway") / "cache")
    yield gateway.start()
    gateway.kill()


@pytest.fixture
def ask(served):
    def post(name, instances, **more):
        reply = served.post(f"/v1/models/{name}:predict", {"instances": instances, **more})
        return reply.json.get("predictions", (reply.status, reply.json.get("error")))

    return post


def own_pipeline(task, folder):
    import transformers

    return transformers.pipeline(task, model=str(folder))


@pytest.mark.parametrize(
    ("architecture", "task", "texts", "parameters"),
    [
        ("BertForSequenceClassification", "text-classification", TEXTS, {"top_k": 2}),
        ("BertForSequenceClassification", "text-classification", [LONG], {"truncation": True}),
        ("BertForTokenClassification", "ner", TEXTS, {"aggregation_strategy": "simple"}),
        ("BertForMaskedLM", "fill-mask", ["a [MASK]", "[MASK] !"], {"top_k": 1}),
        ("BertLMHeadModel", "text-generation", TEXTS, {"max_new_tokens": 3, "do_sample": False}),
    ],
    ids=range(5),
)
def test_parameters_reach_a_pipeline(
    served, ask, models, request, architecture, task, texts, parameters
):
    save_tiny_bert(folder := models / f"pipeline{request.node.callspec.id}", architecture)
    own = own_pipeline(task, folder)(texts, **parameters)

    assert ask(folder.name, texts, parameters=parameters) == close_to(own)
    status, error = ask(folder.name, texts, parameters={"trust_remote_code": True})
    assert (status, next(iter(parameters)) in error) == (400, True)
    as_list, as_column = (
        served.infer(
            folder.name,
            ("x", "BYTES", shape, texts),
            parameters=parameters | {"binary_data_output": False},
        )
        for shape in ([len(texts)], [len(texts), 1])
    )
    assert (as_list.status, as_list.json) == (200, as_column.json)
    for wrong in [], [None], [[1.5]]:
        assert ask(folder.name, wrong)[0] == 400, wrong


def test_a_parameter_with_a_wrong_value_is_refused_by_name(ask, models):
    save_tiny_bert(models / "words", "BertForTokenClassification")
    save_tiny_bert(models / "moods", "BertForSequenceClassification")
    save_tiny_bert(models / "masks", "BertForMaskedLM")

    for model, name, value in [
        ("words", "aggregation_strategy", "bogus"),
        ("words", "stride", -1),
        ("moods", "function_to_apply", "bogus"),
        ("moods", "max_length", -1),
        ("moods", "top_k", "2"),
        ("masks", "tokenizer_kwargs", {"chat_template": "{{ 1 }}"}),
    ]:
        status, error = ask(model, ["a [MASK]"], parameters={name: value})
        assert (status, error.split()[0]) == (400, name)
    nested = {"tokenizer_kwargs": {"truncation": True}}
    own = own_pipeline("fill-mask", models / "masks")(["[MASK] " + LONG], **nested)
    assert ask("masks", ["[MASK] " + LONG], parameters=nested) == close_to(own)


def test_callers_with_other_truncations_do_not_get_each_others(ask, models):
    save_tiny_bert(folder := models / "shared", "BertForSequenceClassification")
    write(folder, {"modelshelf.yaml": "parameters: {truncation: true, top_k: 2}"})
    own, lengths = own_pipeline("text-classification", folder), [3, 5, 9, 40] * 8

    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(
            lambda n: ask("shared", [LONG], parameters={"max_length": n}), lengths
        )

    expected = {n: own([LONG], truncation=True, top_k=2, max_length=n) for n in set(lengths)}
    assert list(answers) == close_to([expected[n] for n in lengths])


def test_a_task_in_the_settings(ask, models):
    labels = {"id2label": {0: "contradiction", 1: "entailment"}, "label2id": {"entailment": 1}}
    save_tiny_bert(folder := models / "zero-shot", "BertForSequenceClassification", **labels)
    write(
        folder,
        {
            "modelshelf.yaml": "task: zero_shot_classification\n"
            "parameters: {candidate_labels: [film, a]}"
        },
    )

    own = own_pipeline("zero-shot-classification", folder)(TEXTS, candidate_labels=["film", "a"])

    assert ask("zero-shot", TEXTS) == close_to(own)


def test_an_embedder_gives_a_vector_for_each_text(served, ask, models, tmp_path):
    from sentence_transformers import SentenceTransformer

    save_tiny_bert(tmp_path, "BertModel")
    own = SentenceTransformer(str(tmp_path), prompts={"query": "what "})
    own.save(str(models / "embedder"), create_model_card=False)
    own.save(str(models / "batched"), create_model_card=False)
    write(models / "batched", {"modelshelf.yaml": "max_batch_size: 2\nmax_batch_delay: 50ms"})
    texts = [*TEXTS, LONG]

    assert ask("embedder", texts) == close_to(own.encode(texts))
    assert ask(
        "embedder", texts, method="encode_query", parameters={"normalize_embeddings": True}
    ) == close_to(own.encode_query(texts, normalize_embeddings=True))
    assert served.post("/predictions/embedder", texts[0]).json == close_to(own.encode(texts[0]))
    vectors = arrays_in(served.infer("embedder", ("text", "BYTES", [3, 1], texts)))["output-0"]
    assert vectors.tolist() == close_to(own.encode(texts))
    assert served.get("/v2/models/embedder").json["outputs"][0]["shape"] == [-1, 8]
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda part: ask("batched", part), [texts[:1], texts[1:]]))
    assert answers[0] + answers[1] == close_to(own.encode(texts))
    assert ask("embedder", [{"text": "a"}])[0] == ask("embedder", ["a"], method="save")[0] == 400
    own.save(str(models / "borrower"), create_model_card=False)
    elsewhere = json.dumps({"tokenizer_name_or_path": str(tmp_path)})
    write(models / "borrower", {"sentence_bert_config.json": elsewhere})
    assert "--trust-code" in ask("borrower", texts)[1]


def test_a_cross_encoder_scores_pairs_and_ranks(served, ask, models, tmp_path):
    from sentence_transformers import CrossEncoder

    save_tiny_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    (own := CrossEncoder(str(tmp_path))).save(str(models / "ranker"), create_model_card=False)
    pairs = [["what film", text] for text in TEXTS]
    scores = close_to(own.predict(pairs))

    assert (
        ask("ranker", pairs)
        == ask("ranker", [{"text": a, "text_pair": b} for a, b in pairs])
        == scores
    )
    tensors = ("text", "BYTES", [2], ["what film"] * 2), ("text_pair", "BYTES", [2], TEXTS)
    assert arrays_in(served.infer("ranker", *tensors))["output-0"].tolist() == scores
    ranked = ask("ranker", [{"query": "what film", "documents": TEXTS}], method="rank")
    assert ranked == close_to([own.rank("what film", TEXTS)])


def test_sequence_to_sequence(served, ask, models):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 1, "num_layers": 1}
    save_tiny(
        folder := models / "t5", "T5ForConditionalGeneration", decoder_start_token_id=0, **sizes
    )
    options = {"max_new_tokens": 4, "num_beams": 2, "suppress_tokens": [0, 1, 2, 3, 4]}

    own = [generated(folder, text, **options) for text in TEXTS]

    assert all(own)
    assert ask("t5", TEXTS, parameters=options) == [{"generated_text": text} for text in own]
    answer = served.infer("t5", ("text", "BYTES", [2], TEXTS), parameters={"extra": options})
    assert arrays_in(answer)["generated_text"].tolist() == own
    assert json.loads(run("check", folder, "--json").stdout)["findings"] == []
    sizes["task_specific_params"] = {"translation_en_to_de": {"prefix": "a "}}
    save_tiny(models / "t5-xx", "T5ForConditionalGeneration", **sizes)
    write(models / "t5-xx", {"modelshelf.yaml": "task: translation_en_to_xx"})
    assert "choose among translation_en_to_de" in ask("t5-xx", TEXTS)[1]


def test_question_answering(served, ask, models):
    save_tiny_bert(folder := models / "qa", "BertForQuestionAnswering")
    pairs = [{"question": "what film", "context": text} for text in ("a film ! what a film", "a")]
    own = [best_answer(folder, **pair) for pair in pairs]

    assert ask("qa", pairs) == close_to(own)
    tensors = (
        (key, "BYTES", [2, 1], [pair[key] for pair in pairs]) for key in ("context", "question")
    )
    assert arrays_in(served.infer("qa", *tensors))["end"].tolist() == [a["end"] for a in own]
    [answers] = ask("qa", [{"question": "what", "context": LONG}], parameters={"top_k": 3})
    assert [LONG[a["start"] : a["end"]] for a in answers] == [a["answer"] for a in answers]
    assert [a["score"] for a in answers] == sorted((a["score"] for a in answers), reverse=True)
    assert (
        ask("qa", [{"question": "what"}])[0]
        == ask("qa", [{"question": LONG, "context": "a"}])[0]
        == 400
    )


def test_an_image(served, ask, models):
    import PIL.Image
    import transformers

    save_tiny(
        folder := models / "vit", "ViTForImageClassification", image_size=16, patch_size=8, **TINY
    )
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    image = PIL.Image.fromarray(numpy.random.default_rng(0).integers(0, 255, (9, 9, 3), "uint8"))
    image.save(file := io.BytesIO(), "PNG")
    own, text = (
        own_pipeline("image-classification", folder),
        base64.b64encode(file.getvalue()).decode(),
    )

    assert served.post("/predictions/vit", file.getvalue()).json == close_to(own(image))
    assert ask("vit", [{"b64": text}], parameters={"top_k": 1}) == close_to(own([image], top_k=1))
    assert ask("vit", [{"image_bytes": {"b64": text}}]) == close_to(own([image]))
    assert served.post("/predictions/vit", {"b64": text}).json == close_to(own(image))
    for damaged in file.getvalue()[:-60], b"no image":
        assert served.post("/predictions/vit", damaged).status == 400
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [text]}
    encoded = {"inputs": [tensor | {"parameters": {"content_type": "base64"}}]}
    [ranked] = arrays_in(served.post("/v2/models/vit/infer", encoded))["output-0"]
    assert list(map(json.loads, ranked)) == close_to(own(image))
    image.save(path := folder / "photo.png")
    for input in [str(path)], [["http://127.0.0.1:9/a"]], [{"url": "a"}]:
        assert "no path or address" in ask("vit", input)[1]
    assert served.infer("vit", ("image", "BYTES", [1], [str(path)])).status == 400


def test_sound(served, ask, models):
    import transformers

    sizes = TINY | {
        "conv_dim": [4],
        "conv_stride": [5],
        "conv_kernel": [10],
        "num_conv_pos_embedding_groups": 1,
    }
    save_tiny(folder := models / "wav", "Wav2Vec2ForSequenceClassification", **sizes)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    samples = numpy.random.default_rng(0).normal(size=(2, 400)).astype("float32")
    own = own_pipeline("audio-classification", folder)(list(samples))

    assert ask("wav", samples.tolist()) == close_to(own)
    answer = arrays_in(served.infer("wav", ("sound", "FP32", [400], samples[0].tolist())))
    assert answer["score"].tolist() == close_to([label["score"] for label in own[0]])
    assert ask("wav", [[0.5, 0.5]])[0] == 400
    assert "no path or address" in ask("wav", ["speech.wav"])[1]


def test_check_says_of_an_architecture_what_a_load_does(ask, models):
    save_tiny_bert(folder := models / "choice", "BertForMultipleChoice")

    [finding] = json.loads(run("check", folder, "--json").stdout)["findings"]

    assert finding["message"].removeprefix("a load would say: ") in ask("choice", TEXTS)[1]


@pytest.mark.not_forked  # The loaders also import transformers at the same time.
@pytest.mark.long
@pytest.mark.heavy
def test_loaders_that_call_from_pretrained_at_once(program, tmp_path):
    for index in range(8):
        save_tiny_bert(folder := tmp_path / f"models/m{index}", "BertForMaskedLM")

    answers = program().do(f"""
        from concurrent.futures import ThreadPoolExecutor
        def load(path):
            from transformers import pipeline
            return pipeline("fill-mask", model=str(path))
        places = dict(models="{folder.parent}", cache_dir="{tmp_path}/c")
        predictor = Predictor(**places, loader=load, memory_budget="16GiB")
        with ThreadPoolExecutor(8) as threads:
            answer = list(threads.map(lambda n: predictor.predict(f"m{{n}}", "a [MASK]"), range(8)))
    """)

    assert answers == close_to([own_pipeline("fill-mask", folder)("a [MASK]")] * 8)
