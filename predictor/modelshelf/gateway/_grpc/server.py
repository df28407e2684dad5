"""Joins the calls to grpcio, behind the same guard, limits and counts as the HTTP routes."""

import asyncio
import traceback
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import grpc

from modelshelf_sidecar.contract.addresses import Address, TcpAddress
from modelshelf_sidecar.contract.errors import BadRequest, Forbidden
from modelshelf_sidecar.shared.http_server.guard import Guard

from .._errors import explained
from .._limits import MAX_BODY_BYTES, MAX_REQUESTS, Held, RequestLimiter
from .._observer import HUNG_UP, Observer
from .._routes import REQUEST_ID_HEADER, VERSION_HEADER, Gateway, GatewayRequest
from .calls import CALLS, Call, model_infer, name_the_model

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    422: grpc.StatusCode.FAILED_PRECONDITION,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_ID, _VERSION = REQUEST_ID_HEADER.lower(), VERSION_HEADER.lower()
# An error's text travels as metadata, of which a client takes 8 KiB. Escaping can triple its bytes.
_MAX_DETAILS_BYTES = 2000
_GOODBYE_SECONDS = 2


class GrpcServer(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(
        self, gateway: Gateway, guard: Guard, limiter: RequestLimiter, observer: Observer
    ) -> None:
        self._gateway, self._guard = gateway, guard
        self._limiter, self._observer = limiter, observer
        options = {
            "grpc.max_receive_message_length": MAX_BODY_BYTES,
            "grpc.max_connection_idle_ms": int(gateway.timeouts.keep_alive * 1000),
            "grpc.max_concurrent_streams": MAX_REQUESTS,
            "grpc.so_reuseport": 0,  # Else a second gateway would share the port in silence.
        }
        self._server = grpc.aio.server(handlers=[self], options=list(options.items()))
        self._handlers = {
            method: grpc.unary_unary_rpc_method_handler(partial(self._serve, method, call))
            for method, call in CALLS.items()
        }
        self._stopping: asyncio.Future[None] | None = None

    async def listen(self, stack: AsyncExitStack, address: Address) -> str:
        try:
            port = self._server.add_insecure_port(str(address).removeprefix("http://"))
        except RuntimeError:
            raise BadRequest(
                f"cannot listen for gRPC on {address}: choose another address"
            ) from None
        await self._server.start()
        stack.push_async_callback(self._server.stop, _GOODBYE_SECONDS)
        got = TcpAddress(address.host, port) if isinstance(address, TcpAddress) else address
        return str(got).removeprefix("http://")

    def refuse_new_calls(self, seconds: float) -> None:
        """Clients are told to go elsewhere, and the calls under way get that long."""
        self._stopping = asyncio.ensure_future(self._server.stop(seconds + _GOODBYE_SECONDS))

    def service(self, details: Any) -> Any:
        """The token is checked here, before a message is read."""
        if (call := CALLS.get(details.method)) and not call.is_open:
            sent = next((v for k, v in details.invocation_metadata if k == "authorization"), "")
            try:
                self._guard.check({"Authorization": sent})
            except Forbidden as error:
                refuse = partial(self._serve, details.method, call, refusal=error)
                return grpc.stream_unary_rpc_method_handler(refuse)
        return self._handlers.get(details.method)

    async def _serve(
        self, method: str, call: Call, body: Any, context: Any, refusal: Exception | None = None
    ) -> bytes:
        metadata = {key: _text(value) for key, value in context.invocation_metadata()}
        request = GatewayRequest(self._gateway, metadata, body=b"" if refusal else body)
        if call.is_open:
            return await call.handler(request)
        status, error, request_id = HUNG_UP, None, metadata.get(_ID)
        try:
            with self._limiter.counting_request() as held:
                if refusal:
                    raise refusal
                if call.handler is model_infer:
                    in_message = name_the_model(request).id
                    request_id = request_id or in_message
                answer, status = await self._answer(call, request, held), 200
        except Exception as caught:
            said = explained(error := caught, request.name, method)
            status = said.status
            # The frames hold the body, in a reference cycle.
            traceback.clear_frames(caught.__traceback__)
        finally:
            request_id = self._observer.id_for(request_id)
            if call.handler is model_infer:
                self._observer.count(request, status, error)
            self._observer.log(request, f"gRPC {method.rpartition('/')[2]}", status, request_id)
            error = None  # This frame is in its traceback.
        told = (_VERSION, request.served_by), (_ID, request_id)
        context.set_trailing_metadata([(k, str(v)) for k, v in told if v is not None])
        if status != 200:
            code = _CODES.get(status, grpc.StatusCode.INTERNAL)
            details = said.message.encode(errors="replace")[:_MAX_DETAILS_BYTES]
            await context.abort(code, details.decode(errors="ignore"))
        return answer

    async def _answer(self, call: Call, request: GatewayRequest, held: Held) -> bytes:
        # Three times the body, since grpcio keeps a copy and a worker is sent one.
        self._limiter.hold(held, min(3 * len(request.body), self._limiter.max_bytes_a_request))
        try:
            with self._limiter.counting_place(request.name):
                return await call.handler(request)
        finally:
            if request.left_running:
                self._limiter.hold_until(held, request.left_running)


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")
