"""Builds networks that share the base's tensors."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch

from modelshelf_sidecar.contract.errors import InvalidModel

from ..._options import Options
from ..load_lock import building
from ..pretrained import Pretrained


class Template(NamedTuple):
    """The base, as the class that some adapters were trained on."""

    network: Any
    untrained: frozenset[str]  # what the base's files lack, such as a classifier


def template_for(base: Pretrained, kind: Any, options: Options) -> Template:
    """It is made from the base's files, which may have parts that the base's class leaves out."""
    with building:
        if kind.__name__ not in base.templates:
            if kind is type(base.network):
                network, untrained = network_like(Template(base.network, frozenset()), {}), ()
            else:
                with _without_load_report():
                    network, said = kind.from_pretrained(base.folder, output_loading_info=True)
                untrained = said["missing_keys"]
                _share_backbone(network, base.network, options)
            base.templates[kind.__name__] = Template(network.eval(), frozenset(untrained))
        found: Template = base.templates[kind.__name__]
    return found


@contextmanager
def _without_load_report() -> Iterator[None]:
    """It would warn that the head is untrained, though each adapter brings its own."""
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(only_errors := lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        logger.removeFilter(only_errors)


def network_like(template: Template, own: Mapping[str, Any], config: Any = None) -> Any:
    """A new network that shares the template's tensors, except those that `own` replaces."""
    model = template.network
    with building, torch.device("meta"):
        network = type(model)(config or copy.deepcopy(model.config))
    if model.can_generate():
        network.generation_config = copy.deepcopy(model.generation_config)
    shared, empty = dict(tensors_of(model)), dict(tensors_of(network))
    if unknown := own.keys() - empty.keys():
        raise misfit(f"has no {min(unknown)}")
    for name, wanted in empty.items():
        tensor = own[name].to(model.device, shared[name].dtype) if name in own else shared[name]
        if tensor.shape != wanted.shape:
            has, needed = shared[name].shape, (tensor if name in own else wanted).shape
            raise misfit(f"has {name} of the shape {[*has]}, not {[*needed]}")
        _put(network, name, tensor)
    return network.eval()


def tensors_of(network: Any) -> Iterator[tuple[str, Any]]:
    """Tied ones come under each of their names."""
    each = {"remove_duplicate": False}
    return chain(network.named_parameters(**each), network.named_buffers(**each))


def misfit(cause: str) -> InvalidModel:
    return InvalidModel(
        f"it does not fit its base, which {cause}: "
        "name the model that it was trained on as `base` in modelshelf.yaml"
    )


def _share_backbone(network: Any, base: Any, options: Options) -> None:
    theirs = dict(tensors_of(base.base_model))
    twins = {
        id(tensor): theirs[name]
        for name, tensor in tensors_of(network.base_model)
        if name in theirs and theirs[name].shape == tensor.shape
    }
    for name, tensor in list(tensors_of(network)):
        # The few others are copied, since local files may be overwritten.
        twin = twins.get(id(tensor))
        _put(network, name, tensor.to(options.device, copy=True) if twin is None else twin)


def _put(network: Any, name: str, tensor: Any) -> None:
    """As a Parameter of its own, so that what PEFT sets on it does not reach the base."""
    path, _, last = name.rpartition(".")
    module = network.get_submodule(path)
    is_parameter = isinstance(getattr(module, last), torch.nn.Parameter)
    setattr(module, last, torch.nn.Parameter(tensor.data, False) if is_parameter else tensor)
