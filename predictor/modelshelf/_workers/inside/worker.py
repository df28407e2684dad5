"""A worker: it loads, calls and unloads models as it is told. Its main thread runs none of that."""

import select
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, ModelShelfError

from ..._threads.pool import NO_LIMIT, ThreadPool
from ..activity import Activity
from ..channel import Channel, Kind, Message
from ..payloads import pack, pack_error, unpack
from .logs import Forwarder, set_warning_filters
from .models import Models
from .turns import Turns

_BEAT_MILLISECONDS = 200
_BUSY_MILLISECONDS = 5
# At Python's 5 ms, a call that often lets go of the GIL would crawl beside one that never does.
_SWITCH_SECONDS = 0.0005


class Worker:
    def __init__(self, channel: Channel, activity: Activity) -> None:
        self._channel, self._activity = channel, activity
        self._threads, self._turns = ThreadPool("load", NO_LIMIT), Turns()
        self._models = Models(activity)
        self._large: set[int] = set()  # the calls whose large messages are still held

    def serve(self) -> None:
        """Until the predictor hangs up."""
        self._activity.claim()
        sys.setswitchinterval(_SWITCH_SECONDS)
        Forwarder(self._channel).install()
        readable = select.poll()
        readable.register(self._channel.link, select.POLLIN)
        while True:
            self._activity.beat()
            self._turns.wait_while_backed_up()
            if readable.poll(_BUSY_MILLISECONDS if self._turns.has_waiting else _BEAT_MILLISECONDS):
                self._take(self._channel.receive())
            self._turns.look()
            self._look_for_leaks()

    def _take(self, messages: list[Message]) -> None:
        models = self._models
        for message in messages:
            if message.kind == Kind.CALL:
                if isinstance(message.payload, bytearray):
                    self._large.add(message.task)
                work = partial(self._answer_call, message)
                self._turns.add(message.copy, work, models.batches(message.copy))
            elif message.kind == Kind.SET_UP:
                # In the main thread, since a loader's module may do what only that one can.
                self._answer(message, lambda m: models.set_up(m.payload))
            elif message.kind == Kind.LOAD:
                models.expect(message.copy)
                load = lambda m: models.load(m.copy, unpack(m.payload))  # noqa: E731
                self._threads.start(partial(self._answer, message, load))
            else:
                self._threads.start(partial(self._answer, message, lambda m: models.unload(m.copy)))

    def _answer_call(self, message: Message) -> None:
        self._models.leaks.call_begins(message.copy)
        self._answer(message, self._call)
        self._models.leaks.call_ends()
        self._look_for_leaks()

    def _look_for_leaks(self) -> None:
        if not (self._large or self._channel.is_busy):  # Those bytes would seem to be a model's.
            for number, size in self._models.leaks.look().items():
                self._channel.send(Kind.GROWN, copy=number, payload=pack(size))

    def _call(self, message: Message) -> Any:
        try:
            job, arguments = unpack(message.payload)
        except Exception as error:
            raise BadRequest(f"a worker cannot unpickle this input: {error}") from None
        finally:
            if isinstance(message.payload, bytearray):
                message.payload.clear()
                self._large.discard(message.task)
        if not warnings.filters:  # Calls of scikit-learn that overlap can leave them so.
            set_warning_filters()
        return self._models.run(message.copy, job, arguments)

    def _answer(self, message: Message, work: Callable[[Message], Any]) -> None:
        slot, who = self._activity.begin(message.task), self._models.name_of(message.copy)
        try:
            kind, payload = Kind.DONE, _packed(work(message), who)
        except BaseException as error:
            kind, payload = Kind.FAILED, pack_error(error, who)
        self._channel.send(kind, message.task, message.copy, payload)
        self._activity.end(slot)


def _packed(output: Any, who: str) -> bytes:
    try:
        return pack(output)
    except Exception as error:
        raise ModelShelfError(
            f"what {who} gave cannot leave its worker, as it cannot be pickled: {error}"
        ) from None
