"""`modelshelf gateway`: from its settings to a predictor, and perhaps a sidecar of its own."""

import gc
import os
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from modelshelf_sidecar.config.options import GATEWAY_OPTIONS, OPTIONS
from modelshelf_sidecar.config.settings import Settings, check_listen, checked, read_and_start_log
from modelshelf_sidecar.contract.addresses import parse_address
from modelshelf_sidecar.contract.errors import BadRequest

from .._arguments import make_config
from .._sidecar.embedded import EmbeddedTransport
from .._sidecar.sources import Sources, identity
from .._sidecar.transport import Transport
from ..predictor import Predictor, host_of
from ._plugins import imported, runtime_from

GATEWAY_ADDRESS = "127.0.0.1:8080"

_OWN = ("listen", "token_file", "preload", "log_format")  # of the settings that serve has too


def gateway(arguments: Namespace) -> None:
    """serve every model over HTTP, to clients of Triton, KServe, TF Serving and TorchServe"""
    flags = vars(arguments)
    given = read_and_start_log(flags, OPTIONS + GATEWAY_OPTIONS)
    own = {option.key: given.pop(option.key) for option in GATEWAY_OPTIONS if option.key in given}
    settings = Settings(**{"listen": parse_address(GATEWAY_ADDRESS), **given})
    check_listen(settings)
    if not find_spec("numpy"):
        raise BadRequest("the gateway needs NumPy: pip install 'modelshelf[gateway]'")
    from ..gateway._limits import Timeouts
    from ..gateway._server import serve

    token, sidecar = settings.token(), own.pop("sidecar", None)
    if "loader" in own:
        own["loader"] = imported(own["loader"], "--loader")
    if "runtime" in own:
        own["runtime"] = runtime_from(own["runtime"])
    connect: Callable[[], Transport]
    if flags["sidecar"] or (sidecar and not (flags["models"] or flags["model"])):
        _refuse_flags_of_serve(flags)
        connect = partial(Transport, sidecar, token)
    else:
        connect = partial(_own_sidecar, flags, checked(settings), given)
    # A garbage collection stops every request, for a tenth of a second once torch is imported.
    # Frozen objects are not looked through. The last freeze comes before the first model loads,
    # since a frozen model would never be freed.
    if own.keys().isdisjoint(["loader", "runtime"]):
        own["after_import"] = cache(gc.freeze)
    gc.freeze()
    with Predictor._from_config(make_config(**own), connect) as predictor:
        serve(host_of(predictor), Timeouts(), settings.listen, token, settings.preload)


def _refuse_flags_of_serve(flags: dict[str, Any]) -> None:
    for option in OPTIONS:
        if option.key not in _OWN and flags[option.key] is not None:
            raise BadRequest(
                f"a running sidecar has its own {option.flag}: drop that, or --sidecar"
            )


def _own_sidecar(flags: dict[str, Any], settings: Settings, given: dict[str, Any]) -> Transport:
    """Starts a sidecar, which is passed the flags and reads the settings from them itself."""
    passed = {
        key: flags[key] or os.environ.get(f"MODELSHELF_{key.upper()}", "").strip() or None
        for key in ("config", *(option.key for option in OPTIONS))
    }
    passed["log_format"] = settings.log_format
    named = sorted(settings.model.items())
    locations = [*filter(None, [settings.models]), *(model.location for _, model in named)]
    naming = [str(settings.models), settings.name_depth, settings.ready_file]
    naming += (f"{name}={model.selection.key(str(model.location))}" for name, model in named)
    sources = Sources(passed, identity({"gateway": naming}, locations), locations)
    return EmbeddedTransport(sources, given.get("cache_dir"), settings.disk_budget)
