"""Runs the calls of several adapters with one pass through their base's backbone.

Each call runs twice: first only up to its backbone, to see what it would send there, and then
whole, with its rows of the shared pass in place of that. So tokens, heads and labels stay its own.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer

from ..padding import ignores_padding

_NAME = "default"  # of the one adapter in each network
_PER_TOKEN = {"input_ids", "attention_mask", "token_type_ids"}


class Member(NamedTuple):
    backbone: Any  # the adapter's own
    layers: dict[str, Any]  # its LoRA layers, by their place in that
    call: Callable[[], Any]


class _Reached(BaseException):
    """Ends a call at its backbone. No library catches it, as it is no Exception."""

    def __init__(self, tokens: dict[str, Any] | None) -> None:
        self.tokens = tokens


class _RowsMixed(Exception):
    """A layer's rows are not the calls', as where DeBERTa projects its table of positions."""


def low_rank_layers(backbone: Any) -> dict[str, Any] | None:
    """The LoRA layers by name. None if one does more than add to an output, as DoRA's do."""
    layers = {n: m for n, m in backbone.named_modules() if isinstance(m, BaseTunerLayer)}
    are_plain = all(type(m) is lora.Linear and not m.lora_variant for m in layers.values())
    return layers if are_plain else None


def run_together(backbone: Any, members: list[Member]) -> list[Any]:
    """`backbone` has no adapter. The caller keeps all other calls of these models out."""
    tokens = list(map(_tokens_of, members))
    outputs: dict[int, Any] = {}
    for group in _alike(tokens, may_pad=ignores_padding(backbone)):
        with suppress(_RowsMixed):  # Each call then gets a pass of its own.
            shared = _shared_pass(backbone, [(members[i].layers, tokens[i]) for i in group])
            outputs.update(zip(group, shared, strict=True))
    return [_finish(member, outputs.get(index)) for index, member in enumerate(members)]


def _tokens_of(member: Member) -> dict[str, Any]:
    """What the call would send its backbone. Empty unless that is just tokens."""

    def stop(input_ids: Any = None, *more: Any, **named: Any) -> None:
        given = {"input_ids": input_ids, **named}
        tokens = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        wants_more = more or given.get("output_hidden_states") or given.get("output_attentions")
        is_plain = {"input_ids", "attention_mask"} <= tokens.keys() <= _PER_TOKEN
        raise _Reached(tokens if is_plain and not wants_more else None)

    try:
        with _in_place_of_forward(member.backbone, stop):
            member.call()
    except _Reached as reached:
        return reached.tokens or {}
    return {}


def _alike(tokens: list[dict[str, Any]], may_pad: bool) -> list[list[int]]:
    """Groups the calls by length, so that one long text does not have all others padded to it."""
    groups = defaultdict(list)
    for index, own in enumerate(tokens):
        if own:
            length = own["input_ids"].shape[1]
            groups[frozenset(own), (length // 16).bit_length() if may_pad else length].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _shared_pass(backbone: Any, parts: list[tuple[dict[str, Any], dict[str, Any]]]) -> list[Any]:
    """From each one's layers and tokens to its output. Padding comes last, and is cut off again."""
    shapes = [tokens["input_ids"].shape for _, tokens in parts]
    ends, longest = list(accumulate(rows for rows, _ in shapes)), max(n for _, n in shapes)
    places = [slice(end - rows, end) for end, (rows, _) in zip(ends, shapes, strict=True)]
    batch = {
        name: torch.cat([_padded(tokens[name], longest) for _, tokens in parts])
        for name in parts[0][1]
    }
    additions = defaultdict(list)
    for (layers, _), rows in zip(parts, places, strict=True):
        for name, layer in layers.items():
            additions[name].append((rows, layer))
    with ExitStack() as hooks, torch.no_grad():
        for name, added in additions.items():
            hook = partial(_add_products, added, ends[-1])
            hooks.enter_context(backbone.get_submodule(name).register_forward_hook(hook))
        output = backbone(**batch, return_dict=True)
    tensors = {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}
    return [
        type(output)(
            **{n: t[rows, :length] if t.ndim == 3 else t[rows] for n, t in tensors.items()}
        )
        for rows, (_, length) in zip(places, shapes, strict=True)
    ]


def _padded(tensor: Any, length: int) -> Any:
    return torch.nn.functional.pad(tensor, (0, length - tensor.shape[1]))


def _add_products(added: list[Any], rows_in_all: int, _: Any, inputs: Any, output: Any) -> None:
    if output.ndim == 2 and len(output) != rows_in_all:  # Some layers take all tokens in one row.
        inputs, output = (
            [inputs[0].unflatten(0, (rows_in_all, -1))],
            output.unflatten(0, (rows_in_all, -1)),
        )
    if len(output) != rows_in_all:
        raise _RowsMixed
    for rows, layer in added:
        down, up = layer.lora_A[_NAME], layer.lora_B[_NAME]
        output[rows] += up(down(inputs[0][rows].to(down.weight.dtype))) * layer.scaling[_NAME]


def _finish(member: Member, output: Any) -> Any:
    """Only a call's first pass is shared, and any further one is its own."""
    unused, forward = [output] if output is not None else [], member.backbone.forward

    def replay(*arguments: Any, **named: Any) -> Any:
        return unused.pop() if unused else forward(*arguments, **named)

    with _in_place_of_forward(member.backbone, replay):
        return member.call()


@contextmanager
def _in_place_of_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """For this thread alone, since a caller of `use` may be calling the module in another."""
    usual, thread = module.forward, threading.get_ident()

    @wraps(usual)  # Some callers look at what it takes.
    def either(*arguments: Any, **named: Any) -> Any:
        return (forward if threading.get_ident() == thread else usual)(*arguments, **named)

    module.forward = either
    try:
        yield
    finally:
        del module.forward
