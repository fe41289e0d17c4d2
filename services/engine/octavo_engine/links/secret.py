import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from octavo_engine.links import health
from octavo_proto import SECRET_METADATA_KEY


async def _refuse(_: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the link secret is missing or wrong")


class RequireSecret(grpc.aio.ServerInterceptor):
    """Refuses a call by its headers. A servicer would get a unary call only once its whole message had been read."""

    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        offered = next((value for key, value in details.invocation_metadata if key == SECRET_METADATA_KEY), b"")
        is_right = isinstance(offered, bytes) and hmac.compare_digest(offered, self._secret)
        if is_right or details.method.startswith(f"/{health.SERVICE}/"):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)
