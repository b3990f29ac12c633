"""Asks the operator's Prometheus whether requests wait for a sleeping SLO. A tenant picks the query, never the URL."""

import json
import math

import aiohttp

from phasetune.controller.kube.reading import fetch
from phasetune.errors import InputError


async def wake_signal(session: aiohttp.ClientSession, prometheus: str | None, query: str) -> bool | str:
    """Whether any sample is above zero, or else why that is not known. Nothing else of the answer is passed on."""
    if not prometheus:
        return "idle.wakeQuery needs the chart's prometheusUrl"
    try:
        data = json.loads(await fetch(session, f"{prometheus}/api/v1/query", query=query))["data"]
        samples = [data["result"]] if data["resultType"] == "scalar" else [each["value"] for each in data["result"]]
        values = [value for _, text in samples if not math.isnan(value := float(text))]
    except InputError as error:
        return "idle.wakeQuery failed: " + str(error).replace(f"{prometheus}/api/v1/query", "Prometheus")
    except (ValueError, LookupError, TypeError):
        return "idle.wakeQuery gives no instant vector"
    return (
        any(value > 0 for value in values) if values else "idle.wakeQuery finds no series; check its names and labels"
    )
