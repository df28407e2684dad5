"""`modelshelf gateway`: from its settings to a predictor, and perhaps a sidecar of its own."""

import gc
import os
from argparse import Namespace
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from modelshelf_sidecar.base.logs import write_to
from modelshelf_sidecar.config.options import GATEWAY_OPTIONS, OPTIONS
from modelshelf_sidecar.config.settings import Settings, check_listen, checked, read_and_start_log
from modelshelf_sidecar.contract.addresses import parse_address
from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.sizes import parse_size

from .._arguments import MAX_WORKERS, make_config
from .._models.config import Config
from .._models.container import container_capacity, container_cores
from .._protocols.messages import with_flags
from .._sidecar.embedded import EmbeddedTransport
from .._sidecar.sources import Sources, identity
from .._sidecar.transport import Transport
from ..predictor import Predictor, host_of
from ..runtimes._by_name import LoaderByName, imported_loader
from . import _stray_output
from ._plugins import runtime_from

GATEWAY_ADDRESS = "127.0.0.1:8080"

# The settings of `serve` that apply to the gateway itself, and not to its sidecar.
_OWN = "listen", "token_file", "preload", "require_preload", "log_format"
_OTHERS_BYTES = 384 << 20  # for the gateway itself, its sidecar and the workers' libraries
_WORKER_BYTES = 256 << 20  # for a worker's calls, and for a library that it imports by itself


def gateway(arguments: Namespace) -> None:
    """serve every model over HTTP and gRPC, to the clients of other model servers"""
    flags = vars(arguments)
    given = read_and_start_log(flags, OPTIONS + GATEWAY_OPTIONS)
    if given.get("log_format") == "json":
        write_to(_stray_output.redirect())
    own = {option.key: given.pop(option.key) for option in GATEWAY_OPTIONS if option.key in given}
    settings = Settings(**{"listen": parse_address(GATEWAY_ADDRESS), **given})
    grpc_address, has_access_log = own.pop("grpc_listen", None), own.pop("access_log", False)
    for address in filter(None, (settings.listen, grpc_address)):
        check_listen(replace(settings, listen=address))
    if grpc_address and not all(map(find_spec, ("grpc", "google", "google.protobuf"))):
        raise BadRequest("--grpc-listen needs the extra `grpc`: pip install 'modelshelf[grpc]'")
    if not find_spec("numpy"):
        raise BadRequest("the gateway needs NumPy: pip install 'modelshelf[gateway]'")
    from ..gateway._limits import Timeouts
    from ..gateway._routes import Gateway
    from ..gateway._server import Serving, serve

    token, sidecar = settings.token(), own.pop("sidecar", None)
    config = _config(own)
    connect: partial[Transport]
    if flags["sidecar"] or (
        sidecar and not (flags["models"] or flags["model"] or flags["allow_source"])
    ):
        _refuse_flags_of_serve(flags)
        connect = partial(Transport, sidecar, token)
    else:
        connect = partial(_own_sidecar, flags, checked(settings), given)
    gc.freeze()  # A garbage collection stops every request, and does not look through these.
    with Predictor._from_config(config, connect) as predictor:
        served = Gateway(
            host_of(predictor), Timeouts(), has_own_sidecar=connect.func is _own_sidecar
        )
        preloading = settings.preload, settings.require_preload
        serve(served, Serving(settings.listen, grpc_address, token, *preloading, has_access_log))


def _config(own: dict[str, Any]) -> Config:
    """`own` has the gateway's settings, which become a Predictor's arguments."""
    own["environments"] = own.pop("environment", None)
    if "runtime" in own:
        own["runtime"] = runtime_from(own["runtime"])
    own.setdefault("workers", _usual_workers(own.get("memory_budget"), own.get("device", "cpu")))
    if "loader" in own:
        own["loader"] = (LoaderByName if own["workers"] else imported_loader)(own["loader"])
    elif not (own["workers"] or "runtime" in own):
        # The last freeze comes before the first model loads, as a frozen one would never be freed.
        own["after_import"] = cache(gc.freeze)
    try:
        return make_config(**own)
    except BadRequest as error:
        raise BadRequest(with_flags(str(error))) from None


def _usual_workers(memory_budget: str | None, device: str) -> int:
    """One for each core, as far as the memory outside the budget allows. A GPU gets one."""
    if device.strip().lower() != "cpu":
        return 1
    capacity = container_capacity().bytes
    spare = capacity - parse_size(memory_budget or "50%").bytes_of(capacity) - _OTHERS_BYTES
    return max(min(container_cores(), spare // _WORKER_BYTES, MAX_WORKERS), 1)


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
    naming += map(str, settings.allow_source)
    sources = Sources(passed, identity({"gateway": naming}, locations), locations)
    return EmbeddedTransport(sources, given.get("cache_dir"), settings.disk_budget)
