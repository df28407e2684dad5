"""Tiny LoRA adapters on one base, beside PEFT's answers for each alone."""

import dataclasses
import json
import logging
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelshelf import InvalidModel
from support.adapters import own_pipeline, save_adapter
from support.helpers import until, write
from support.sidecar import OFTEN
from support.texts import WORDS, close_to, save_tiny, save_tiny_bert

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore")]

TEXTS = ["what a film !", "film", "a film ! what a film"]
ADAPTERS = {
    "plain": {},
    "labels": {"labels": ["bad", "fair", "good"], "r": 4, "target_modules": ["key", "dense"]},
    "scaled": {"use_rslora": True, "rank_pattern": {"query": 1}, "alpha_pattern": {"value": 3}},
    "everywhere": {"target_modules": "all-linear"},
    "embeddings": {"target_modules": ["word_embeddings", "query"]},
    "dora": {"use_dora": True},
    "biases": {"bias": "all", "modules_to_save": ["pooler"]},
    "tokens": {"task": "TOKEN_CLS", "labels": ["O", "B-FILM", "I-FILM"]},
    "vectors": {"task": "FEATURE_EXTRACTION"},
}


def own_answers(folder, base, task="SEQ_CLS", labels=None, **_):
    pipeline = own_pipeline(folder, base, task, labels)
    return {text: close_to(pipeline([text])) for text in TEXTS}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_tiny_bert(base := folder / "base/1", "BertForSequenceClassification")
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        save_adapter(folder / name / "1", base, seed, **options)
    return folder


@pytest.fixture(scope="module")
def own(saved):
    import transformers

    base = transformers.pipeline("text-classification", model=str(saved / "base/1"))
    answers = {n: own_answers(saved / n / "1", saved / "base/1", **o) for n, o in ADAPTERS.items()}
    return answers | {"base": {text: close_to(base([text])) for text in TEXTS}}


@pytest.fixture
def models(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "models")


@pytest.fixture
def start(serve, attach, models):
    return lambda **options: attach(serve("--models", models, *OFTEN), None, **options)


def loaded(predictor):
    return sorted((model["name"], model["version"]) for model in predictor.stats()["loaded"])


def call_at_random(predict, own, calls=160):
    def call(seed):
        draw = random.Random(seed)
        name, text = draw.choice(sorted(own)), draw.choice(TEXTS)
        assert predict(name, text) == own[name][text], name

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(call, range(calls)))


def test_each_adapter_and_the_base_give_their_own_answers_to_many_threads(start, own):
    predictor = start()

    call_at_random(lambda name, text: predictor.predict(name, [text]), own)

    assert loaded(predictor) == sorted((name, 1) for name in own)


def test_the_calls_of_different_adapters_share_a_pass(start, own, monkeypatch):
    from modelshelf.runtimes._hugging_face.adapters import shared_pass

    predictor, adapters_in_a_pass, run = start(max_batch_size=16), [], shared_pass._shared_pass

    def counted(backbone, parts):
        output = run(backbone, parts)
        adapters_in_a_pass.append(len({id(layers) for layers, _ in parts}))
        return output

    def in_a_list(name, text):
        answer = predictor.predict(name, text)
        return [answer] if name in ("tokens", "vectors") else answer

    monkeypatch.setattr(shared_pass, "_shared_pass", counted)
    call_at_random(in_a_list, own, calls=320)

    assert max(adapters_in_a_pass) > 1


def test_a_caller_of_use_gets_its_own_answers_beside_a_batch(start, own):
    predictor = start(max_batch_size=16)

    def either(name, text):
        if text != TEXTS[0]:
            return predictor.predict(name, text)
        with predictor.use(name) as pipeline:
            return pipeline(text)

    call_at_random(either, {name: own[name] for name in ("plain", "labels")})


def test_an_adapter_shares_the_tensors_of_its_base(start):
    predictor = start()

    with predictor.use("base") as base, predictor.use("tokens") as adapter:
        theirs = {tensor.data_ptr() for tensor in base.model.parameters()}
        its_own = [n for n, t in adapter.model.named_parameters() if t.data_ptr() not in theirs]

    assert {name for name in its_own if "lora_" not in name} == {
        "classifier.weight",
        "classifier.bias",
    }


def test_the_base_stays_while_its_adapters_come_and_go(start, own):
    predictor = start(memory_budget="350MiB", size_of=lambda _: 100 << 20)

    for name in [*ADAPTERS, *ADAPTERS]:
        assert predictor.predict(name, TEXTS[:1]) == own[name][TEXTS[0]]
        assert ("base", 1) in loaded(predictor)

    assert predictor.stats()["predictor"]["evictions"] == 2 * len(ADAPTERS) - 2
    predictor.evict("base")
    assert loaded(predictor) == []


@pytest.mark.parametrize("changed", ["plain", "base"])
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
def test_a_new_version_is_swapped_in_whole(
    start, models, own, tmp_path, background, changed, workers
):
    import transformers

    predictor, stop, text = start(workers=workers), threading.Event(), TEXTS[0]
    adapter, base, new = models / "plain/1", models / "base/1", tmp_path / "new"
    if changed == "base":
        shutil.copytree(base, base := new)
        network = transformers.AutoModelForSequenceClassification.from_pretrained(base)
        network.bert.pooler.dense.bias.data += 1
        network.save_pretrained(base)
    else:
        adapter = save_adapter(new, base, seed=99)
    before, after = own["plain"][text], own_answers(adapter, base)[text]

    def call():
        while not stop.is_set():
            assert predictor.predict("plain", [text]) in (before, after)

    assert predictor.predict("plain", [text]) == before != after
    callers = [background(call) for _ in range(2)]
    try:
        new.rename(models / changed / "2")
        until(lambda: predictor.predict("plain", [text]) == after)
    finally:
        stop.set()

    assert [caller.result(30) for caller in callers] == [None, None]
    until(lambda: predictor.stats()["predictor"]["models"] == 2)


@pytest.mark.heavy
def test_adapters_answer_through_the_gateway_also_after_their_workers_are_killed(
    gateway, models, own
):
    served = gateway("--models", models, "--workers", 2, "--max-batch-size", 8)

    def predict(name, text):
        return served.predict(name, [text]).json.get("predictions")

    for name in own:
        assert predict(name, TEXTS[0]) == own[name][TEXTS[0]]
    for worker in served.workers:
        worker.kill()
    until(lambda: predict("plain", TEXTS[0]))

    call_at_random(predict, own, calls=60)


def test_a_generator(start, models):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "initializer_range": 0.5}
    save_tiny(base := models / "gpt", "GPT2LMHeadModel", eos_token_id=0, bos_token_id=0, **sizes)
    parameters, predictor, answers = {"max_new_tokens": 6, "do_sample": False}, start(), set()

    for seed in range(3):
        folder = save_adapter(models / f"w{seed}", base, seed, "CAUSAL_LM", named="gpt", r=8)
        answer = predictor.predict(folder.name, TEXTS, parameters=parameters)
        assert answer == own_pipeline(folder, base, "CAUSAL_LM")(TEXTS, **parameters)
        answers.add(str(answer))

    assert len(answers) > 1


def test_an_embedder_keeps_the_pooling_of_its_base(start, models, tmp_path):
    import peft
    from sentence_transformers import SentenceTransformer

    save_tiny_bert(tmp_path / "bert", "BertModel")
    SentenceTransformer(str(tmp_path / "bert")).save(str(models / "embedder"))
    tuned = SentenceTransformer(str(models / "embedder"))
    before = tuned.encode(TEXTS)
    tuned.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    tuned.save(str(models / "tuned"))
    write(models, {"tuned/modelshelf.yaml": "base: embedder"})
    predictor = start()

    assert predictor.predict("tuned", TEXTS).tolist() == close_to(tuned.encode(TEXTS))
    assert predictor.predict("embedder", TEXTS).tolist() == close_to(before)


def test_an_embedder_saved_with_other_settings_has_those(start, models, tmp_path):
    import peft
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    save_tiny_bert(tmp_path / "bert", "BertModel")
    tuned = SentenceTransformer(str(tmp_path / "bert")).append(Dense(8, 4))
    tuned.save(str(models / "embedder"), create_model_card=False)
    before = tuned.encode(TEXTS)
    tuned.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    tuned[1], tuned[2], tuned.max_seq_length = Pooling(8, "max"), Dense(8, 4), 6
    tuned.prompts, tuned.default_prompt_name = {"query": "what "}, "query"
    tuned.save(str(models / "tuned"), create_model_card=False)
    write(models, {"tuned/modelshelf.yaml": "base: embedder"})
    predictor = start()

    assert predictor.predict("tuned", TEXTS).tolist() == close_to(tuned.encode(TEXTS))
    assert predictor.predict("embedder", TEXTS).tolist() == close_to(before)


def test_an_adapter_with_added_tokens(start, models):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base := models / "base/1")
    tokenizer.add_tokens(["great"])
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    network.resize_token_embeddings(len(WORDS) + 1, mean_resizing=False)
    tuned = peft.get_peft_model(network, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    tuned.save_pretrained(models / "more", save_embedding_layers=True)
    tokenizer.save_pretrained(models / "more/tokenizer")
    write(models, {"more/modelshelf.yaml": "base: base"})
    own = transformers.pipeline("text-classification", model=network, tokenizer=tokenizer)

    assert start().predict("more", "a great film") == close_to(own("a great film"))


def test_adapters_share_a_tokenizer_only_if_its_chat_template_is_the_same(start, models):
    import transformers

    tokenizer, predictor = transformers.AutoTokenizer.from_pretrained(models / "base/1"), start()
    for name, tokenizer.chat_template in {"plain": "a", "labels": "a", "dora": "b"}.items():
        tokenizer.save_pretrained(models / name / "1")

    with predictor.use("plain") as one, predictor.use("labels") as same, predictor.use("dora") as b:
        assert one.tokenizer is same.tokenizer
        assert (one.tokenizer.chat_template, b.tokenizer.chat_template) == ("a", "b")


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("ConvBert", {"embedding_size": 8}),  # The padding reaches the tokens beside it.
        ("DebertaV2", {"relative_attention": True, "share_att_key": True, "pos_att_type": "c2p"}),
    ],
)
def test_a_batch_changes_no_answer_where_no_pass_can_be_shared(
    start, models, background, architecture, config
):
    kind = f"{architecture}ForSequenceClassification"
    save_tiny_bert(base := models / "odd", kind, type_vocab_size=2, **config)
    layers = {"target_modules": ".*key(_proj)?", "named": "odd"}
    folders = [save_adapter(models / f"a{seed}", base, seed, **layers) for seed in range(3)]
    predictor = start(max_batch_size=3, max_batch_delay=20)

    calls = [background(predictor.predict, f.name, t) for f, t in zip(folders, TEXTS, strict=True)]

    for folder, text, call in zip(folders, TEXTS, calls, strict=True):
        assert call.result(60) == own_answers(folder, base)[text]


def test_each_of_pefts_variants_but_dora_is_refused_by_name(start, models):
    import peft

    fields = dataclasses.fields(peft.LoraConfig)
    variants = {field.name for field in fields if field.metadata.get("is_lora_variant")}
    config, predictor = json.loads((models / "plain/1/adapter_config.json").read_text()), start()
    assert "alora_invocation_tokens" in variants

    for key in variants - {"use_dora"}:
        write(models, {f"{key}/adapter_config.json": json.dumps(config | {key: [1]})})
        with pytest.raises(InvalidModel, match=f"its {key} is not served"):
            predictor.predict(key, TEXTS)


def test_a_head_that_the_base_lacks(start, models, caplog, monkeypatch):
    save_tiny_bert(base := models / "masked", "BertForMaskedLM")
    options = {"task": "TOKEN_CLS", "labels": ["A", "B"]}
    folder = save_adapter(models / "tagger", base, 0, named="masked", **options)
    no_pooler = save_adapter(models / "random", base, 0, named="masked")
    own = own_answers(folder, base, **options)[TEXTS[0]]
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    predictor = start()

    assert predictor.predict("tagger", TEXTS[:1]) == own
    assert "classifier.weight" not in caplog.text
    with pytest.raises(InvalidModel, match=r"pooler.* would be random"):
        predictor.predict(no_pooler.name, TEXTS)


@pytest.mark.parametrize(
    ("named", "settings", "message"),
    [
        ("missing", "", "base 'missing' is not among the models here: add it"),
        ("/home/training/bert", "", "write `base: NAME`"),
        ("s3://elsewhere/bert", "", "write `base: NAME`"),
        ("hf://org/bert", "format: transformers", "write `base: NAME`"),
        ("base", "base: s3://elsewhere/bert", "base"),
        ("base", "base: wide", "does not fit its base"),
        ("base", "base: labels", "is no text model"),
        ("base", "base: plain", "plain"),
        ("base", "base: circle", "circle"),
    ],
)
def test_a_base_that_cannot_be_used_is_named(start, models, own, named, settings, message):
    config = json.loads((models / "plain/1/adapter_config.json").read_text())
    shutil.copytree(models / "plain", models / "circle")
    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 1}
    save_tiny(models / "wide", "BertForSequenceClassification", num_hidden_layers=1, **sizes)
    files = {
        "plain/1/adapter_config.json": json.dumps(config | {"base_model_name_or_path": named}),
        "plain/1/modelshelf.yaml": settings,
        "circle/1/modelshelf.yaml": "base: plain",
    }
    write(models, files)
    predictor = start()

    with pytest.raises(InvalidModel, match=message):
        predictor.predict("plain", TEXTS)

    assert predictor.predict("dora", TEXTS[:1]) == own["dora"][TEXTS[0]]
