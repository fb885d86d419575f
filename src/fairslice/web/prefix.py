"""Serving under a path prefix. Routes never see it, whether or not the proxy strips it."""

from starlette.datastructures import URL, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def under_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if f"{scope['path']}/".startswith(f"{prefix}/"):
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
            scope["raw_path"] = scope["raw_path"].removeprefix(prefix.encode()) or b"/"
        if scope["path"] == "/openapi.json":
            scope["root_path"] = prefix  # FastAPI gives it as the address of the API.

        async def send_prefixed(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                # A 307 leads to the leader's port. Other whole addresses are not ours.
                if (to := headers.get("location")) and (to[0] == "/" or message["status"] == 307):
                    headers["location"] = str(URL(to).replace(path=prefix + URL(to).path))
            await send(message)

        await app(scope, receive, send_prefixed)

    return serve if prefix else app
