"""Adapters on DistilBERT and DistilGPT2, in a bucket, beside PEFT's answers for each alone."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapters import own_pipeline, save_adapter
from support.helpers import read
from support.texts import published

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore")]

BERT, GPT = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
TEXTS = ["What a wonderful film!", "Oslo is far from here, and the trains are slow."]
GREEDY = {"max_new_tokens": 6, "do_sample": False}
ADAPTERS = {
    "two": (BERT, "SEQ_CLS", None, {"target_modules": ["q_lin", "v_lin"]}),
    "three": (BERT, "SEQ_CLS", ["a", "b", "c"], {"target_modules": ["lin1"], "r": 16}),
    "dora": (BERT, "SEQ_CLS", None, {"target_modules": ["k_lin"], "use_dora": True}),
    "tagger": (BERT, "TOKEN_CLS", ["O", "B-X", "I-X"], {"target_modules": ["out_lin", "lin2"]}),
    "poet": (GPT, "CAUSAL_LM", None, {}),
    "clerk": (GPT, "CAUSAL_LM", None, {"r": 8}),
}


def rough(answer):
    """Sums in a batch have another order, and six layers add that up."""
    return [
        {k: pytest.approx(v, abs=1e-4) if k == "score" else v for k, v in row.items()}
        for row in answer
    ]


def test_each_answers_as_peft_does_while_others_come_and_go(gateway, bucket, tmp_path):
    bases, own = {repo: published(repo) for repo in (BERT, GPT)}, {}
    for repo, folder in bases.items():
        shutil.copytree(folder, tmp_path / "models" / repo.partition("/")[2])
    for seed, (name, (repo, task, labels, lora)) in enumerate(ADAPTERS.items()):
        folder = tmp_path / "models" / name
        save_adapter(folder, bases[repo], seed, task, labels, named=repo, **lora)
        pipeline = own_pipeline(folder, bases[repo], task, labels)
        own[name] = {text: pipeline([text], **(GREEDY if repo == GPT else {}))[0] for text in TEXTS}
    bucket.put(read(tmp_path / "models"))
    names = [f"--model={repo}={bucket.uri}/{repo.partition('/')[2]}" for repo in bases]
    served = gateway("--models", bucket.uri, *names, "--max-batch-size", 8, "--idle-timeout", "1s")

    def call(seed):
        draw = random.Random(seed)
        name, text = draw.choice(sorted(ADAPTERS)), draw.choice(TEXTS)
        body = {"instances": [text], "parameters": GREEDY if ADAPTERS[name][0] == GPT else {}}
        reply = served.post(f"/v1/models/{name}:predict", body)
        assert reply.status == 200, reply.json
        [answer], expected = reply.json["predictions"], own[name][text]
        if isinstance(answer, dict):
            answer, expected = [answer], [expected]
        assert answer == rough(expected), name

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(120)))

    assert own["poet"] != own["clerk"]
