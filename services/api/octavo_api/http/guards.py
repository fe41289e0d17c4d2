import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_api.dialects.openai.errors import error_response


class RequireKey:
    """Middleware that denies every path but the open ones, so that a new route is guarded by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in self._open_paths
        if is_open or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        refusal = HTTPException(401, "the API key is missing or wrong", headers={"www-authenticate": "Bearer"})
        await error_response(refusal)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        # Every key is compared, so that the time taken does not tell which one matched.
        matches = [hmac.compare_digest(token.encode("latin-1"), key) for key in self._keys]
        return scheme.lower() == "bearer" and any(matches)
