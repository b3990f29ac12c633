"""HTTP reads that are bounded in size and time, whatever the other side does."""

import time
from collections.abc import Mapping

import httpx

from phasetune.errors import InputError
from phasetune.slo import http_url

TIMEOUT_SECONDS = 5.0
MAX_BODY_BYTES = 64 << 20


class RefusedError(InputError):
    """The server is there, and will not serve this."""


def fetch(
    client: httpx.Client, url: str, params: Mapping[str, str | float] | None = None, seconds: float = TIMEOUT_SECONDS
) -> bytes:
    deadline, body = time.monotonic() + seconds, bytearray()
    shown = without_password(url)
    try:
        with client.stream("GET", url, params=params, timeout=seconds) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise InputError(f"{shown}: the answer is larger than {MAX_BODY_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("too slow")
    except httpx.TimeoutException:
        raise InputError(f"{shown}: no answer within {seconds:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"{shown}: cannot be read: {error}") from None
    if not response.is_success:
        kind = RefusedError if response.is_client_error else InputError
        raise kind(f"{shown}: answered {response.status_code}: {body[:200].decode(errors='replace')!r}")
    return bytes(body)


def without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def base_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/metrics").removesuffix("/v1")


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def checked_url(text: str) -> str:
    try:
        return http_url(text)
    except ValueError as error:
        raise InputError(str(error)) from None


def new_client() -> httpx.Client:
    """Engines are near. A proxy from the environment would only be in the way."""
    return httpx.Client(trust_env=False)
