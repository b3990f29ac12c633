"""What phasetune's HTTP servers have in common."""

import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request

from phasetune.errors import InputError


def listen(address: str) -> socket.socket:
    """Binds before anything else starts, so that a port in use is a plain error."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise InputError(f"{address!r} is not an address to listen on; write it like 127.0.0.1:9470")
    host = host.strip("[]")
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", int(port)), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from None


def plain_app() -> FastAPI:
    # FastAPI's documentation pages load scripts from elsewhere.
    return FastAPI(openapi_url=None, docs_url=None, redoc_url=None)


def server(app: FastAPI, **settings: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        limit_concurrency=256,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
        **settings,
    )
    return uvicorn.Server(config)


async def bounded_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {limit >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)
