import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo_api.dialects.openai.errors import error_response


class RequireKey:
    """Middleware that denies every path but the open ones, so that a new route is guarded by default."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Sequence[str]) -> None:
        self._app, self._keys, self._open_paths = app, [key.encode() for key in keys], open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] not in self._open_paths:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            matches = [hmac.compare_digest(token.encode("latin-1"), key) for key in self._keys]
            if scheme.lower() != "bearer" or not any(matches):
                app = error_response(
                    HTTPException(401, "the API key is missing or wrong", {"www-authenticate": "Bearer"})
                )
        await app(scope, receive, send)
