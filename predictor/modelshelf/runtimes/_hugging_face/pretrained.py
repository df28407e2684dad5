"""What a loaded text model lends to its adapters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ..._threads.locks import ForkSafeLock


@dataclass(eq=False)
class Pretrained:
    folder: Path
    network: Any  # a PreTrainedModel
    tokenizer: Any
    lock: ForkSafeLock  # of the model's calls, and so of its adapters', which share the tokenizer
    templates: dict[str, Any] = field(default_factory=dict)  # by the class that adapters need
    # Trainers save one with each adapter, and it is larger than the adapter. By their files' hash.
    tokenizers: WeakValueDictionary[str, Any] = field(default_factory=WeakValueDictionary)
