"""LoRA adapters. Each gets a network of its own, which shares all the base's tensors that it can.

So no adapter's load or call changes what another sees, and PEFT's own layers give its answers.
"""

from .loading import load

__all__ = ["load"]
