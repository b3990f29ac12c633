"""Pieces of PromQL that rules and dashboards share."""

from phasetune.metrics import Metric

OBJECTIVE = "namespace, slo, phase, percentile"
TTFT_PARTS = 'phase=~"preparation|queue|prefill|handover"'


def series(metric: Metric, *matchers: str, suffix: str = "") -> str:
    inner = ", ".join(filter(None, matchers))
    return f"{metric.name}{suffix}" + f"{{{inner}}}" * bool(inner)


def bucket_rates(metric: Metric, window: str, by: str, *matchers: str) -> str:
    labels = f"le, {by}" if by else "le"
    return f"sum by ({labels}) (rate({series(metric, *matchers, suffix='_bucket')}[{window}]))"
