"""1,000 adapters on DistilBERT: memory, calls beside plain PEFT's, and first answers."""

import gc
import itertools
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import peft
import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness import Results, alternate, seconds, spread
from modelshelf import Predictor
from support.adapters import save_adapter
from support.texts import published

ADAPTERS, ROOM, LOADS = 1000, 100, 5000
WARM, CALLERS, CALLS, ROUNDS = 50, 32, 256, 5
TEXT, WEIGHTS = "What a wonderful film that was!", "adapter_model.safetensors"
MIB = 1 << 20


def by_popularity(count, draws):
    """By Zipf's law."""
    shares = 1 / numpy.arange(1, count + 1)
    picks = numpy.random.default_rng(0).choice(count, draws, p=shares / shares.sum())
    return [f"a{pick}" for pick in picks]


def save_models(models):
    base = shutil.copytree(published("distilbert/distilbert-base-uncased"), models / "base")
    first = save_adapter(models / "a0", base, 0, r=8, target_modules=["q_lin", "v_lin"])
    weights = load_file(first / WEIGHTS)
    for number in range(1, ADAPTERS):
        (folder := models / f"a{number}").mkdir()
        shutil.copy(first / "adapter_config.json", folder)
        own = {name: tensor + torch.randn_like(tensor) / 100 for name, tensor in weights.items()}
        save_file(own, folder / WEIGHTS)
    for number in range(ROUNDS + 1):
        plain(models, [f"a{number}"]).merge_and_unload().save_pretrained(models / f"full{number}")
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(models / f"full{number}")


def plain(models, names):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(models / "base")
    model = peft.PeftModel.from_pretrained(network, models / names[0], names[0])
    for name in names[1:]:
        model.load_adapter(models / name, name)
    return model.eval()


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def memory(results, models, make):
    with make() as trial:  # The libraries take memory of their own at their first use.
        trial.predict("a0", TEXT)
        base_size = next(m["bytes"] for m in trial.stats()["loaded"] if m["name"] == "base")
    each = (models / "a0" / WEIGHTS).stat().st_size
    with make(memory_budget=base_size + ROOM * each) as predictor:
        predictor.predict("base", "What a [MASK]!")
        before, samples = resident(), []
        names = iter(by_popularity(ADAPTERS, 10 * LOADS))
        for step in range(1, 11):
            times = []
            while predictor.stats()["predictor"]["misses"] < step * LOADS // 10:
                predictor.predict(next(names), TEXT)
                for name in itertools.islice(names, 19):
                    times.append(seconds(partial(predictor.load, name)))
            count = predictor.stats()["predictor"]["models"] - 1
            samples.append((resident() - before, count * each))
            loads = [time for time in times if time > 1e-3]
            print(
                f"after {step * LOADS // 10} loads: {samples[-1][0] / MIB:.0f} MiB over the base's "
                f"for {count} adapters of {each / MIB:.1f} MiB; a load takes {spread(loads, 'ms')}",
                flush=True,
            )
    results.check("memory over the adapters' files", max(a / b for a, b in samples), at_most=1.5)
    results.check("the last sample over the second", samples[-1][0] / samples[1][0], at_most=1.1)


def calls_a_second(call):
    with ThreadPoolExecutor(CALLERS) as callers:
        names = by_popularity(WARM, CALLS)
        return CALLS / seconds(lambda: list(callers.map(call, names)))


def throughput(results, models, make):
    """Only the most popular, since PEFT's set_adapter slows with each that it has."""
    names = [f"a{number}" for number in range(WARM)]
    model, lock = plain(models, names), threading.Lock()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "base")

    def with_peft(name):
        with lock, torch.no_grad():
            model.set_adapter(name)
            return model(**tokenizer(TEXT, return_tensors="pt")).logits.softmax(-1)

    with make(max_batch_size=CALLERS, preload=names) as batched, make(preload=names) as alone:
        ways = {
            "ours": lambda name: batched.predict(name, TEXT),
            "without batching": lambda name: alone.predict(name, TEXT),
            "PEFT under a lock": with_peft,
        }
        rates = alternate({way: partial(calls_a_second, f) for way, f in ways.items()}, ROUNDS)
    print("without batching:", spread(rates.pop("without batching"), "a second"))
    results.compare("calls of 50 adapters", rates.pop("ours"), rates, "a second", at_least=2)


def first_answers(make):
    with make(preload=["base"]) as predictor:

        def first(prefix, numbers):
            return seconds(partial(predictor.predict, f"{prefix}{next(numbers)}", TEXT))

        ways = {prefix: partial(first, prefix, itertools.count()) for prefix in ("a", "full")}
        times = alternate(ways, ROUNDS)
    print(f"first answer: adapter {spread(times['a'], 'ms')}, copy {spread(times['full'], 'ms')}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcome = Results("adapters")
    with tempfile.TemporaryDirectory() as scratch:
        save_models(folder := Path(scratch, "models"))
        predictor_with = partial(Predictor, models=folder, cache_dir=Path(scratch, "cache"))
        first_answers(predictor_with)
        throughput(outcome, folder, predictor_with)
        memory(outcome, folder, predictor_with)
    outcome.exit()
