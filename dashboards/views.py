"""What the three Grafana dashboards show. Fleet percentiles come from summed histograms."""

from typing import Literal, NamedTuple

from phasetune import metrics as m
from phasetune.dashboards.promql import TTFT_PARTS, bucket_rates, series

# Grafana escapes these values for a regular expression, since each variable allows several.
SLO = 'namespace=~"$namespace", slo=~"$slo"'
PODS = 'namespace=~"$namespace", pod=~"$pod"'
RATE = "$__rate_interval"
OBJECTIVE = "{{slo}} {{phase}} {{percentile}}"


class Panel(NamedTuple):
    title: str
    queries: dict[str, str]
    """By legend."""
    unit: str = "s"
    kind: Literal["lines", "stacked", "steps", "stat", "names", "verdict", "heatmap"] = "lines"
    width: int = 12
    help: str = ""


class View(NamedTuple):
    uid: str
    title: str
    panels: list[Panel]
    by_pod: bool = False


def _of(metric: m.Metric, by: str, *matchers: str) -> str:
    """Whichever controller leads."""
    return f"max by ({by}) ({series(metric, SLO, *matchers)})"


def _quantile(q: float, by: str, matcher: str, metric: m.Metric = m.PHASE) -> str:
    """From spans where there are any, and else in the engine's coarser buckets."""
    sources = (metric, m.ENGINE_PHASE) if metric is m.PHASE else (metric,)
    return " or ".join(f"histogram_quantile({q}, {bucket_rates(each, RATE, by, PODS, matcher)})" for each in sources)


def _tail(phase: str) -> dict[str, str]:
    return {f"p{q * 100:g}": _quantile(q, "", f'phase="{phase}"') for q in (0.5, 0.95, 0.99)}


def _by_pool(phase: str, q: float) -> str:
    pools = f"max by (namespace, pod, pool) ({series(m.REPLICA_INFO, SLO)})"
    rates = [
        f"rate({series(each, PODS, f'phase={phase!r}', suffix='_bucket')}[{RATE}])"
        for each in (m.PHASE, m.ENGINE_PHASE)
    ]
    return " or ".join(
        f"histogram_quantile({q}, sum by (le, pool) ({rate} * on (namespace, pod) group_left (pool) {pools}))"
        for rate in rates
    )


def _rate(counter: str) -> str:
    return f"sum(rate({series(m.COUNTERS[counter], PODS)}[{RATE}]))"


def _missed(window: str) -> str:
    by = "slo, phase, percentile"
    misses, samples = (
        f"sum by ({by}) (sum_over_time({series(each, SLO)}[{window}]))"
        for each in (m.OBJECTIVE_MISSES, m.OBJECTIVE_SAMPLES)
    )
    return f"{misses} / ({samples} > 0) / {_of(m.OBJECTIVE_ALLOWED, by)}"


_EACH = "slo, phase, percentile"
_DIAGNOSIS = Panel(
    "Diagnosis", {"{{cause}}": f"{_of(m.DIAGNOSIS, 'slo, cause')} == 1"}, "none", "names", 6, "The first cause."
)
_VERDICT = Panel("Verdict", {"{{slo}}": _of(m.SLO_MET, "slo")}, "none", "verdict", 6)
_GPUS = {"{{slo}} {{pool}}": _of(m.POOL_GPUS, "slo, pool")}
_AGAINST_TARGET = Panel(
    "Each objective against its target",
    {OBJECTIVE: f"{_of(m.OBJECTIVE_MEASURED, _EACH)} / {_of(m.OBJECTIVE_TARGET, _EACH)}"},
    "percentunit",
    help="Above 100% the objective is broken.",
)

VIEWS = (
    View(
        "phasetune-slo",
        "phasetune: SLO",
        [
            _VERDICT,
            _DIAGNOSIS,
            Panel(
                "Error budget used",
                {"{{phase}} {{percentile}}": _missed("$__range")},
                "percentunit",
                "stat",
                6,
                "Over the time range.",
            ),
            Panel("Cost per million output tokens", {"{{slo}}": _of(m.COST, "slo")}, "currencyUSD", "stat", 6),
            _AGAINST_TARGET,
            Panel("Burn rate", {OBJECTIVE: _missed(RATE)}, "none", help="1 uses the error budget exactly up."),
            Panel(
                "Goodput and demand",
                {"{{slo}} goodput": _of(m.GOODPUT, "slo"), "{{slo}} demand": _of(m.DEMAND, "slo")},
                "reqps",
            ),
            Panel("GPUs", _GPUS, "none", "steps"),
            Panel("First cause over time", _DIAGNOSIS.queries, "none", "stacked", 24, "For a breach that is over."),
        ],
    ),
    View(
        "phasetune-phases",
        "phasetune: phases",
        [
            _VERDICT,
            _DIAGNOSIS,
            Panel("Spans cover", {"least": f"min({series(m.SPAN_COVERAGE, PODS)})"}, "percentunit", "stat", 6),
            Panel("Engines readable", {"share": f"avg({series(m.ENGINE_UP, PODS)})"}, "percentunit", "stat", 6),
            Panel(
                "Where TTFT goes, on average",
                {
                    "{{phase}}": " or ".join(
                        " / ".join(
                            f"sum by (phase) (rate({series(each, PODS, TTFT_PARTS, suffix=s)}[{RATE}]))"
                            for s in ("_sum", "_count")
                        )
                        for each in (m.PHASE, m.ENGINE_PHASE)
                    )
                },
                kind="stacked",
                help="Means add up; percentiles do not.",
            ),
            Panel(
                "p95 of each part of TTFT, as clients see it",
                {"{{phase}}": _of(m.SLO_PHASE, "phase", TTFT_PARTS, 'percentile="p95"')},
            ),
            *(Panel(phase.upper(), _tail(phase), width=8) for phase in ("ttft", "tpot", "itl")),
            *(
                Panel(
                    f"{phase.upper()} heat map",
                    {"{{le}}": bucket_rates(m.PHASE, RATE, "", PODS, f'phase="{phase}"')},
                    kind="heatmap",
                )
                for phase in ("ttft", "itl")
            ),
            Panel("TTFT p95 by pool", {"{{pool}}": _by_pool("ttft", 0.95)}, width=8),
            Panel("TTFT p95 by pod", {"{{pod}}": _quantile(0.95, "pod", 'phase="ttft"')}, width=8),
            Panel(
                "TTFT p95 by prompt length",
                {"{{prompt_class}}": _quantile(0.95, "prompt_class", "", m.TTFT_BY_PROMPT)},
                width=8,
            ),
            Panel("TPOT p95 by pod", {"{{pod}}": _quantile(0.95, "pod", 'phase="tpot"')}, width=8),
            Panel(
                "Requests",
                {name: f"sum({series(m.GAUGES[name], PODS)})" for name in ("running", "waiting")},
                "none",
                width=8,
            ),
            Panel(
                "KV cache in use",
                {"{{pod}}": f"max by (pod) ({series(m.GAUGES['kv_usage'], PODS)})"},
                "percentunit",
                width=8,
            ),
            Panel(
                "Arrivals and what befell them",
                {name: _rate(name) for name in ("arrivals", "preemptions", "aborted")},
                "reqps",
            ),
            Panel("Tokens a second", {name: _rate(f"{name}_tokens") for name in ("prompt", "output")}, "short"),
        ],
        by_pod=True,
    ),
    View(
        "phasetune-tuner",
        "phasetune: tuner",
        [
            Panel("Token budget", {"{{pool}} {{state}}": _of(m.POOL_TOKEN_BUDGET, "pool, state")}, "none", "steps", 8),
            Panel("Batch cap", {"{{pool}} {{state}}": _of(m.POOL_BATCH_CAP, "pool, state")}, "none", "steps", 8),
            Panel(
                "Replicas",
                {
                    "{{pool}} {{state}}": _of(m.POOL_REPLICAS, "pool, state"),
                    "{{pool}} wanted": _of(m.WANTED_REPLICAS, "pool"),
                },
                "none",
                "steps",
                8,
            ),
            Panel(
                "Predicted and measured, against the target",
                {
                    f"{OBJECTIVE} {label}": f"{_of(metric, _EACH)} / {_of(m.OBJECTIVE_TARGET, _EACH)}"
                    for label, metric in (("predicted", m.PREDICTED), ("measured", m.OBJECTIVE_MEASURED))
                },
                "percentunit",
            ),
            Panel(
                "Decisions",
                {"{{kind}}": f"sum by (kind) (increase({series(m.DECISIONS, SLO)}[{RATE}]))"},
                "none",
                "stacked",
            ),
        ],
    ),
)
DECISIONS = f"sum by (pool, kind) (increase({series(m.DECISIONS, SLO)}[1m])) > 0"
VARIABLES = {
    "namespace": f"label_values({m.SLO_INFO.name}, namespace)",
    "slo": f'label_values({m.SLO_INFO.name}{{namespace=~"$namespace"}}, slo)',
    "pod": f'label_values({m.ENGINE_UP.name}{{namespace=~"$namespace"}}, pod)',
}
