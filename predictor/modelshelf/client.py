"""The sidecar's clients. They deal in files; `Predictor` loads them."""

import os
from collections.abc import Coroutine, Generator
from typing import Any, Self

from modelshelf_sidecar.contract.names import Version
from modelshelf_sidecar.contract.wire import ModelStatus, Refreshed, Stats

from ._sidecar import calls
from ._sidecar.lease import Lease
from ._sidecar.transport import AsyncTransport, Transport

__all__ = ["AsyncClient", "Client"]


class Client:
    """Calls the sidecar at `http://HOST:PORT` or `unix:PATH`. Safe in threads and across forks."""

    def __init__(self, sidecar: str | None = None, *, token: str | None = None) -> None:
        self._transport = Transport(sidecar, token)

    def load(
        self, name: str, version: Version = "latest", *, timeout: float | None = None
    ) -> Lease:
        """Fetches the model if need be, and holds its files until the lease is closed."""
        return self._transport.run(calls.load(name, version, timeout))

    def evict(self, name: str, version: Version = None) -> list[int]:
        """Removes one version from the cache, or all. Returns those that went."""
        return self._transport.run(calls.evict(name, version))

    def refresh(self, name: str) -> Refreshed:
        """Asks the source now, and returns when any change is on disk."""
        return self._transport.run(calls.refresh(name))

    def pin(self, name: str) -> None:
        """Keeps the model's latest on disk, whichever version that is, until `unpin`."""
        self._transport.run(calls.pin(name))

    def unpin(self, name: str) -> None:
        self._transport.run(calls.unpin(name))

    def add(self, name: str, uri: str | os.PathLike[str]) -> None:
        """Lets the name lead to an address under one of the sidecar's --allow-source prefixes."""
        self._transport.run(calls.add(name, uri))

    def remove(self, name: str) -> None:
        """Removes a model that was added, with its pin and its cached files."""
        self._transport.run(calls.remove(name))

    def models(self, *, all: bool = False) -> list[ModelStatus]:
        """The models named or loaded so far or, with `all`, all that the source has."""
        return self._transport.run(calls.models(all))

    def stats(self) -> Stats:
        return self._transport.run(calls.stats())

    def close(self) -> None:
        """No connection outlasts a call, so there is none to end. Leases stay open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(self, sidecar: str | None = None, *, token: str | None = None) -> None:
        self._transport = AsyncTransport(sidecar, token)

    def load(
        self, name: str, version: Version = "latest", *, timeout: float | None = None
    ) -> "_ComingLease":
        """Use it as `async with client.load(name) as lease`, or await it and close the lease."""
        return _ComingLease(self._transport.run(calls.load(name, version, timeout)))

    async def evict(self, name: str, version: Version = None) -> list[int]:
        return await self._transport.run(calls.evict(name, version))

    async def refresh(self, name: str) -> Refreshed:
        return await self._transport.run(calls.refresh(name))

    async def pin(self, name: str) -> None:
        await self._transport.run(calls.pin(name))

    async def unpin(self, name: str) -> None:
        await self._transport.run(calls.unpin(name))

    async def add(self, name: str, uri: str | os.PathLike[str]) -> None:
        await self._transport.run(calls.add(name, uri))

    async def remove(self, name: str) -> None:
        await self._transport.run(calls.remove(name))

    async def models(self, *, all: bool = False) -> list[ModelStatus]:
        return await self._transport.run(calls.models(all))

    async def stats(self) -> Stats:
        return await self._transport.run(calls.stats())

    async def close(self) -> None:
        """As `Client.close`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _ComingLease(Coroutine[Any, Any, Lease]):
    """A coroutine, so that `create_task` takes it, and also an asynchronous context manager."""

    def __init__(self, loading: Coroutine[Any, Any, Lease]) -> None:
        self._loading = loading

    def send(self, value: Any) -> Any:
        return self._loading.send(value)

    def throw(self, *error: Any) -> Any:
        return self._loading.throw(*error)

    def close(self) -> None:
        self._loading.close()

    def __await__(self) -> Generator[Any, None, Lease]:
        return self._loading.__await__()

    async def __aenter__(self) -> Lease:
        self._lease = await self._loading
        return self._lease.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self._lease.close()
