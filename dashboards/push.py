"""Puts dashboards into a Grafana folder. One that is already there as it should be is left alone."""

import hashlib
from collections.abc import Iterator
from typing import Any

from grafana_client.api import GrafanaApi
from grafana_client.client import GrafanaException
from niquests.exceptions import RequestException

from phasetune.errors import InputError
from phasetune.sources.http import without_password

_FIXES = {401: "; check the token", 403: "; the token's service account needs the Editor role"}
_SERVERS_OWN = ("id", "version")


def push(url: str, token: str, folder_title: str, dashboards: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yields each uid with `created`, `updated` or `unchanged`."""
    grafana = GrafanaApi.from_url(url, credential=token, timeout=15)
    try:
        folder = next((each["uid"] for each in grafana.folder.get_all_folders() if each["title"] == folder_title), None)
        if folder is None:
            uid = "phasetune-" + hashlib.sha256(folder_title.encode()).hexdigest()[:10]
            folder = grafana.folder.create_folder(folder_title, uid)["uid"]
        for uid, wanted in dashboards.items():
            found = _stored(grafana, uid)
            same = found and all(found["dashboard"].get(k) == v for k, v in wanted.items() if k not in _SERVERS_OWN)
            if found and same and found["meta"].get("folderUid") == folder:
                yield uid, "unchanged"
                continue
            grafana.dashboard.update_dashboard({"dashboard": wanted, "folderUid": folder, "overwrite": True})
            yield uid, "updated" if found else "created"
    except GrafanaException as error:
        raise InputError(f"{without_password(url)}: {error.message}{_FIXES.get(error.status_code, '')}") from None
    except RequestException as error:
        raise InputError(f"{without_password(url)}: cannot be reached: {type(error).__name__}") from None
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{without_password(url)}: does not answer like Grafana's HTTP API") from None


def _stored(grafana: Any, uid: str) -> Any:
    try:
        return grafana.dashboard.get_dashboard(uid)
    except GrafanaException as error:
        if error.status_code != 404:
            raise
        return None
