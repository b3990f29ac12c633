"""The API server, as JSON in and out with a hard deadline on every call."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from phasetune.controller.kube import names
from phasetune.errors import InputError

Object = dict[str, Any]
TIMEOUT_SECONDS = 8.0
MERGE, JSON_PATCH = "application/merge-patch+json", "application/json-patch+json"
SLOS = f"{names.GROUP}/{names.VERSION}", names.PLURAL
PODS = "v1", "pods"


class ApiError(InputError):
    def __init__(self, status: int, message: str) -> None:
        """A status of 0 means that no answer came."""
        super().__init__(message)
        self.status = status


def path(resource: tuple[str, str], namespace: str | None, *rest: str) -> str:
    """Every name is quoted, so none can lead out of its namespace."""
    api_version, plural = resource
    parts = [*(("namespaces", namespace) if namespace else ()), plural, *rest]
    return "/".join(["/api/v1" if api_version == "v1" else f"/apis/{api_version}", *(quote(p, safe="") for p in parts)])


class Api:
    def __init__(self, configuration: Configuration) -> None:
        self.configuration, self._client = configuration, ApiClient(configuration)

    @classmethod
    async def connect(cls, kubeconfig: Path | None) -> Self:
        """The named file, else the pod's service account. No default address is ever tried."""
        configuration = Configuration()
        try:
            if kubeconfig:
                await config.load_kube_config(str(kubeconfig), client_configuration=configuration, persist_config=False)
            elif "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(client_configuration=configuration)
            else:
                raise InputError("not in a cluster; name one with --kubeconfig FILE or KUBECONFIG")
        except InputError:
            raise
        except Exception as error:  # The loader lets whatever a malformed file causes through.
            raise InputError(
                f"{kubeconfig or 'the service account'}: not a usable Kubernetes config ({error})"
            ) from None
        return cls(configuration)

    def without_credentials(self) -> Self:
        """For calls made with someone else's token."""
        bare = Configuration(host=self.configuration.host, ssl_ca_cert=self.configuration.ssl_ca_cert)
        bare.verify_ssl, bare.tls_server_name = self.configuration.verify_ssl, self.configuration.tls_server_name
        return type(self)(bare)

    async def close(self) -> None:
        await self._client.close()

    async def call(
        self,
        method: str,
        address: str,
        body: Any = None,
        content_type: str = "application/json",
        token: str | None = None,
        **query: str,
    ) -> Object:
        headers = {"Accept": "application/json", "Content-Type": content_type}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        query |= {} if method in ("GET", "DELETE") else {"fieldManager": names.FIELD_MANAGER}
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                request = await self._client.param_serialize(
                    method,
                    address,
                    query_params=list(query.items()),
                    header_params=headers,
                    body=body,
                    auth_settings=["BearerToken"],
                )
                response = await self._client.call_api(*request)
                answer = json.loads(await response.read())
        except (TimeoutError, aiohttp.ClientError, OSError, ValueError) as error:
            raise ApiError(0, f"the API server did not answer {method} {address}: {error!r}") from None
        if response.status >= 300:
            raise ApiError(response.status, str(answer.get("message", response.status)))
        return dict(answer)

    async def get(self, address: str, **query: str) -> Object:
        return await self.call("GET", address, **query)

    async def items(self, address: str, selector: str = "") -> list[Object]:
        return list((await self.get(address, labelSelector=selector))["items"] or ())
