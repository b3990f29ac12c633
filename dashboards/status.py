"""The status page: every SLO in one table, the worst first, and then each in full."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from phasetune.dashboards.pages import render

Document = dict[str, Any]
STALE_SECONDS = 120.0
ORDER = ("broken", "stale", "unknown", "met")
_OF_TTFT = ("preparation", "queue", "prefill", "handover")
PARTS = {"ttft": _OF_TTFT, "e2e": (*_OF_TTFT, "decode")}


class Row(NamedTuple):
    name: str
    verdict: str
    status: Document
    troubles: list[Document]
    broken: list[Document]
    """Its objectives that are missed, the worst first."""
    guilty: list[str]
    """The largest part of each of those that has parts."""
    overshoot: float
    """The worst objective's measurement over its target."""


def _largest_part(objective: Document, phases: Document) -> str | None:
    def seconds(phase: str) -> float:
        return float(phases[phase].get(objective["percentile"], phases[phase]["p99"]))

    return max((part for part in PARTS.get(objective["phase"], ()) if part in phases), key=seconds, default=None)


def _row(slo: Document, now: float) -> Row:
    status = slo["status"]
    phases = status.get("phases", {})

    def overshoot(objective: Document) -> float:
        measured = phases.get(objective["phase"], {}).get(objective["percentile"], 0.0)
        target = (
            slo.get("targets", {}).get(objective.get("series", objective["phase"]), {}).get(objective["percentile"])
        )
        return float(measured / target) if target else 0.0

    broken = sorted((o for o in status.get("objectives", ()) if o["verdict"] == "broken"), key=overshoot, reverse=True)
    stale = "updatedAt" in status and now - datetime.fromisoformat(status["updatedAt"]).timestamp() > STALE_SECONDS
    conditions = status.get("conditions", ())
    troubles = {
        c["reason"]: c for c in conditions if c["type"] != "SLOMet" and (c["type"], c["status"]) != ("Ready", "True")
    }
    return Row(
        name="/".join(filter(None, (slo["namespace"], slo["name"]))),
        verdict="stale" if stale else status.get("verdict", "unknown"),
        status=status,
        troubles=list(troubles.values()),
        broken=broken,
        guilty=list(dict.fromkeys(filter(None, (_largest_part(each, phases) for each in broken)))),
        overshoot=max(map(overshoot, broken), default=0.0),
    )


def status_page(slos: Sequence[Document], now: float) -> str:
    """Each has `namespace`, `name` and `status`, and may have `targets`: seconds by phase and percentile."""
    rows = sorted(
        (_row(slo, now) for slo in slos),
        key=lambda row: (ORDER.index(row.verdict), -row.overshoot, not row.troubles, row.name),
    )
    counts = {verdict: count for verdict in ORDER if (count := sum(row.verdict == verdict for row in rows))}
    return render("status.html", title="phasetune", rows=rows, counts=counts, parts=_OF_TTFT)
