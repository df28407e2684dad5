"""Whether texts of different lengths can share a batch with no answer changed.

Some networks, such as ConvBERT, let the padding reach the tokens beside it despite the mask.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

_ignores_padding: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # by backbone


def can_pad(network: Any, tokenizer: Any) -> bool:
    """For a classifier. Padding on the left moves a text's positions, and a decoder finds a text's
    last token by the config's padding token.
    """
    token = getattr(tokenizer, "pad_token_id", None)
    if token is None or token != getattr(network.config, "pad_token_id", None):
        return False
    return tokenizer.padding_side == "right" and ignores_padding(network)


def ignores_padding(network: Any) -> bool:
    """It is tried once: other tokens under the mask must leave the text's output as it is."""
    backbone = network.base_model
    if backbone not in _ignores_padding:
        is_same = False
        with suppress(Exception):  # It takes more than tokens, so nothing is known of it.
            is_same = torch.equal(_output(backbone, padding=0), _output(backbone, padding=1))
        _ignores_padding[backbone] = is_same
    return _ignores_padding[backbone]


def _output(backbone: Any, padding: int) -> Any:
    text, length = [2, 3, 4], 8
    ids = torch.tensor([text + [padding] * (length - len(text))], device=backbone.device)
    mask = (torch.arange(length, device=backbone.device) < len(text)).long()[None]
    with torch.no_grad():
        return backbone(input_ids=ids, attention_mask=mask)[0][:, : len(text)]
