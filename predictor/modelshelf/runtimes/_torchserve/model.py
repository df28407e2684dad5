"""A TorchServe handler, run in this process with the context that TorchServe gives it."""

import copy
import importlib.util
import inspect
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ts
from ts.context import Context, RequestProcessor
from ts.utils.util import PredictionException

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel, ModelShelfError

from ..._protocols.http import HttpAnswer, HttpRequest
from ..._protocols.signature import Call, Signature
from ..._threads.locks import ForkSafeLock
from .._base import Batching, RuntimeModel
from .._mirror import Mirror
from .._namespace import Namespace
from .._options import Options
from .request import request_of
from .settings import Properties, read_settings

_DEFAULT_DELAY_MS = 100  # as in TorchServe

Handle = Callable[[Any, Any], Any]


class _NoMetrics:
    def __getattr__(self, name: str) -> Callable[..., "_NoMetrics"]:
        return lambda *_, **__: self


class Handler(RuntimeModel):
    """`model` is the handler's object or function. It gets one batch at a time."""

    _signature = Signature("handler")

    def __init__(
        self, path: Path, options: Options, properties: Properties, name: str | None
    ) -> None:
        options.require_trust("a TorchServe handler")
        settings = read_settings(path, properties, name)
        size = settings.numbers.get("batchSize", 1)
        if size > 1:
            delay = settings.numbers.get("maxBatchDelay", _DEFAULT_DELAY_MS) / 1000
            self._own_batching = Batching(size, delay)
        folder = Path(tempfile.mkdtemp(prefix="modelshelf-handler-"))
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        try:
            Mirror(copy_all=not options.may_map(path)).add(path, folder)
            described, self._lock = settings.manifest["model"], ForkSafeLock()
            self._namespace = Namespace([folder], str(described.get("modelFile", "")))
            weakref.finalize(self, self._namespace.close).atexit = False
            gpu = int(options.device.partition(":")[2] or 0) if options.device != "cpu" else None
            self._context = Context(
                *(name or described.get("modelName"), str(folder), settings.manifest, size, gpu),
                ts.__version__,
                metrics=_NoMetrics(),
                model_yaml_config=settings.own,
            )
            with self._namespace.running(), _with_torchserves_errors():
                self.model, self._handle = self._initialized(described["handler"])
        except BaseException:
            remove()
            raise

    def _predict(self, input: Any, call: Call) -> Any:
        return self._batch([input], call)[0]

    def _batch(self, items: list[Any], call: Call) -> list[Any]:
        """An item that is a whole HTTP request gets a whole answer."""
        # A batch that fails is run again, so the handler must not have changed its items.
        given = copy.deepcopy(items) if len(items) > 1 else items
        context, (fields, headers) = self._context, zip(*map(request_of, given), strict=True)
        with self._lock, self._namespace.running(), _with_torchserves_errors():
            context.request_ids = {index: str(uuid.uuid4()) for index in range(len(items))}
            context.request_processor = processors = list(map(RequestProcessor, headers))
            outputs = self._handle(list(fields), context)
            statuses = list(map(context.get_response_status, range(len(items))))
        if not isinstance(outputs, list) or len(outputs) != len(items):
            raise InvalidModel(
                f"the handler must return a list of {len(items)}, one for each request, "
                f"and returned {outputs!r:.80}"
            )
        for (code, phrase), output in zip(statuses, outputs, strict=True):
            if code >= 400:
                raise _answered(code, f"{phrase or ''} {output!s:.500}")
        return [
            HttpAnswer(output, own.get_response_headers(), code)
            if isinstance(item, HttpRequest)
            else output
            for item, output, own, (code, _) in zip(
                items, outputs, processors, statuses, strict=True
            )
        ]

    def _initialized(self, handler: str) -> tuple[Any, Handle]:
        file, _, function = handler.partition(":")
        name = file.removesuffix(".py").rpartition("/")[2]
        if self._namespace.has(name):
            module = self._namespace.module(name)
        elif name.isidentifier() and importlib.util.find_spec(own := f"ts.torch_handler.{name}"):
            module = importlib.import_module(own)  # such as image_classifier
        else:
            raise InvalidModel(f"its manifest names the handler {file!r}, which it lacks: add that")
        if handle := getattr(module, function or "handle", None):
            handle(None, self._context)
            return handle, handle
        members = inspect.getmembers(module, inspect.isclass)
        classes = {kind for _, kind in members if kind.__module__ == module.__name__}
        if len(classes := {kind for kind in classes if hasattr(kind, "handle")}) != 1:
            raise InvalidModel(
                f"{file} must have a function {function or 'handle'}, "
                "or one class with a method handle"
            )
        instance: Any = classes.pop()()
        instance.initialize(self._context)
        return instance, instance.handle


@contextmanager
def _with_torchserves_errors() -> Iterator[None]:
    try:
        yield
    except PredictionException as error:
        raise _answered(error.error_code, error.message) from error
    except SystemExit as error:
        raise ModelShelfError("the handler called sys.exit: have it raise an error") from error


def _answered(status: int, text: str) -> ModelShelfError:
    return (BadRequest if status < 500 else ModelShelfError)(
        f"the handler answered {status}: {text}"
    )


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:  # A forked child must leave its parent's files.
        shutil.rmtree(folder, ignore_errors=True)
