"""The benchmark's entries as a table, as JSON and as a page."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import inf
from statistics import fmean, median
from typing import Any, TypeVar

from phasetune.dashboards.pages import render
from phasetune.dashboards.plots import Plot, Series
from phasetune.lab.bench.contest import Entry
from phasetune.lab.bench.trials import ENOUGH

CAVEAT = "The GPUs are emulated, and the rivals are re-implemented rules, each with its threshold picked in hindsight."
K = TypeVar("K", bound=Hashable)


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], K]) -> dict[K, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def _cheapest_rival(entries: Sequence[Entry], knobs: str) -> Entry | None:
    rivals = [
        e
        for e in entries
        if e.knobs == knobs and e.policy not in ("phasetune", "oracle") and e.result.attainment >= ENOUGH
    ]
    return min(rivals, key=lambda entry: entry.result.gpu_hours, default=None)


def comparisons(entries: Sequence[Entry]) -> Iterator[dict[str, Any]]:
    """phasetune's GPU-hours over the cheapest rival's and the oracle's: medians over seeds, by scenario."""
    own = [entry for entry in entries if entry.policy == "phasetune"]
    runs = _grouped(entries, lambda e: (e.scenario, e.slo, e.seed))
    for (scenario, slo, knobs), seeds in _grouped(own, lambda e: (e.scenario, e.slo, e.knobs)).items():
        peers = [runs[scenario, slo, entry.seed] for entry in seeds]
        rivals = [
            (entry, rival) for entry, run in zip(seeds, peers, strict=True) if (rival := _cheapest_rival(run, knobs))
        ]
        oracles = [next(each for each in run if each.policy == "oracle") for run in peers]
        yield {
            "scenario": scenario,
            "slo": slo,
            "knobs": knobs,
            "attainment": median(entry.result.attainment for entry in seeds),
            "overRival": median(e.result.gpu_hours / r.result.gpu_hours for e, r in rivals) if rivals else None,
            "overOracle": median(e.result.gpu_hours / o.result.gpu_hours for e, o in zip(seeds, oracles, strict=True)),
        }


def summary(entries: Sequence[Entry]) -> list[str]:
    rows, lines = list(comparisons(entries)), []
    for slo, knobs in dict.fromkeys((row["slo"], row["knobs"]) for row in rows):
        own = [row for row in rows if (row["slo"], row["knobs"]) == (slo, knobs)]
        ratios = [row["overRival"] for row in own if row["overRival"]]
        rival = f"{median(ratios) - 1:+.0%} GPU-hours against the cheapest rival" if ratios else "no rival attains 95%"
        over_oracle = median(row["overOracle"] for row in own) - 1
        # Saving GPUs by missing the SLO is no win.
        strict = median([r["overRival"] if r["attainment"] >= ENOUGH else inf for r in own if r["overRival"]] or [inf])
        if strict < inf and strict != median(ratios):
            rival += f" ({strict - 1:+.0%} with its misses counted as losses)"
        lines.append(
            f"{slo}, from {knobs} knobs: {rival}, {over_oracle:+.0%} against the oracle; "
            f"95% attained in {sum(row['attainment'] >= ENOUGH for row in own)} of {len(own)} scenarios"
        )
    return lines


def to_json(entries: Sequence[Entry]) -> dict[str, Any]:
    results = [
        {"scenario": e.scenario, "slo": e.slo, "seed": e.seed, "policy": e.policy, "knobs": e.knobs}
        | {"gpuHours": e.result.gpu_hours, "attainment": e.result.attainment, "goodput": e.result.goodput}
        | e.details
        for e in entries
    ]
    return {"emulated": True, "results": results, "comparisons": list(comparisons(entries))}


def _rows(entries: Sequence[Entry]) -> list[list[str]]:
    rows = [["policy", "knobs", "GPU-hours", "attainment", "goodput/s"]]
    for (policy, knobs), seeds in _grouped(entries, lambda e: (e.policy, e.knobs)).items():
        hours, attained, goodput = (
            median(getattr(e.result, n) for e in seeds) for n in ("gpu_hours", "attainment", "goodput")
        )
        rows.append([policy, knobs, f"{hours:.1f}", f"{attained:.1%}", f"{goodput:.1f}"])
    return rows


def to_text(entries: Sequence[Entry]) -> str:
    lines = []
    for (scenario, slo), own in _grouped(entries, lambda e: (e.scenario, e.slo)).items():
        lines += [f"{scenario}, {slo}", *("  {:<11}{:<9}{:>10}{:>12}{:>11}".format(*row) for row in _rows(own)), ""]
    return "\n".join([*lines, *summary(entries), CAVEAT])


def _plots(entries: Sequence[Entry]) -> list[Plot]:
    dots = [
        Series(policy, [(e.result.gpu_hours, e.result.attainment) for e in own], dots=True)
        for policy, own in _grouped(entries, lambda e: e.policy).items()
    ]
    first = [entry for entry in entries if entry.seed == entries[0].seed]
    shown = [e for e in first if e.policy == "oracle" or (e.policy, e.knobs) == ("phasetune", "default")]
    shown += filter(None, (_cheapest_rival(first, knobs) for knobs in ("default", "tuned")))
    stride = 1 + len(shown[0].result.minutes) // 300
    lines = [
        Series(
            f"{e.policy} ({e.knobs})",
            [
                (at, fmean(m.gpus for m in e.result.minutes[at : at + stride]))
                for at in range(0, len(e.result.minutes), stride)
            ],
        )
        for e in shown
    ]
    return [Plot("Attainment", "GPU-hours", dots, "{:.0%}".format, ENOUGH, log_x=True), Plot("GPUs", "minute", lines)]


def to_html(entries: Sequence[Entry]) -> str:
    groups = _grouped(entries, lambda e: (e.scenario, e.slo))
    sections = [(f"{scenario}, {slo}", _rows(own), _plots(own)) for (scenario, slo), own in groups.items()]
    return render("bench.html", title="phasetune bench", caveat=CAVEAT, summary=summary(entries), sections=sections)
