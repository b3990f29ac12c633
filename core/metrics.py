"""Every metric that phasetune exports. The names are a public interface."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


ALL: list[Metric] = []


def _metric(name: str, kind: Literal["counter", "gauge", "histogram"], help: str, *labels: str) -> Metric:
    ALL.append(Metric(f"phasetune_{name}", kind, help, labels))
    return ALL[-1]


SECOND_EDGES = (
    *(0.0001, 0.0003, 0.001, 0.002, 0.003, 0.005, 0.0075),
    *(round(step * 10.0**power, 6) for power in (-2, -1, 0, 1) for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)),
    *(100.0, 150.0, 200.0, 300.0, 600.0),
)
TOKEN_EDGES = tuple(float(2**power) for power in range(19))

PHASE = _metric("phase_seconds", "histogram", "Time per phase, from spans; ITL from the live scheduler.", "phase")
ENGINE_PHASE = _metric("engine_phase_seconds", "histogram", "Time per phase, in the engine's own buckets.", "phase")
PHASE_WINDOW = _metric(
    "phase_window_seconds",
    "gauge",
    "Percentiles over the sidecar's window, from the best evidence. Never average or add them.",
    "phase",
    "percentile",
    "bound",
)
TTFT_BY_PROMPT = _metric("ttft_by_prompt_seconds", "histogram", "TTFT by class of prompt length.", "prompt_class")
LENGTH = _metric("request_length_tokens", "histogram", "Prompt and output lengths, from spans.", "part")
STEP_SIZE = _metric("step_size_tokens", "histogram", "Tokens per forward pass, from the live scheduler.")
COUNTERS = {
    "arrivals": _metric("arrivals_total", "counter", "Requests that reached the engine, refused ones included."),
    "finished": _metric("requests_finished_total", "counter", "Requests that the engine finished."),
    "refused": _metric("requests_refused_total", "counter", "Requests that the engine turned away."),
    "aborted": _metric("requests_aborted_total", "counter", "Requests that ended in an abort or an error."),
    "abandoned": _metric("requests_abandoned_total", "counter", "Requests whose client left, at least."),
    "prompt_tokens": _metric("prompt_tokens_total", "counter", "Prompt tokens."),
    "output_tokens": _metric("output_tokens_total", "counter", "Output tokens."),
    "preemptions": _metric("preemptions_total", "counter", "Requests put back for lack of KV cache."),
    "prefix_queries": _metric("prefix_cache_query_tokens_total", "counter", "Tokens looked up in the prefix cache."),
    "prefix_hits": _metric("prefix_cache_hit_tokens_total", "counter", "Tokens found in the prefix cache."),
}
GAUGES = {
    "running": _metric("requests_running", "gauge", "Requests in the batch."),
    "waiting": _metric("requests_waiting", "gauge", "Requests in the queue."),
    "kv_usage": _metric("kv_cache_usage_ratio", "gauge", "Share of the KV cache in use."),
}
TOKEN_BUDGET = _metric("token_budget", "gauge", "The token budget: in_force, floor and ceiling.", "bound")
BATCH_CAP = _metric("batch_cap", "gauge", "The batch cap: in_force and ceiling.", "bound")
SPAN_COVERAGE = _metric("span_coverage_ratio", "gauge", "Share of the window's finished requests that left a span.")
ENGINE_UP = _metric("engine_up", "gauge", "1 while the engine's metrics can be read.")
ENGINE_INFO = _metric("engine_info", "gauge", "The engine's dialect and models.", "dialect", "model")
ENGINE_METRIC = _metric("engine_metric_info", "gauge", "Engine metrics that are missing or unknown.", "metric", "state")
SCHEDULER_UP = _metric("scheduler_up", "gauge", "1 while the live scheduler reports and follows the knobs.")
SCRAPES = _metric("scrapes_total", "counter", "Scrapes of the engine: ok or failed.", "outcome")
RESTARTS = _metric("engine_restarts_total", "counter", "Times that the engine's counters were reset.")
SPANS = _metric("spans_total", "counter", "Request spans: accepted, late, duplicate, invalid or dropped.", "outcome")
EXPORT_FAILURES = _metric("export_failures_total", "counter", "Batches that a collector did not get.", "signal")
