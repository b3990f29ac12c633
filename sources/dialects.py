"""What each engine calls its metrics. Of several names for one quantity, the first that is present wins."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dialect:
    name: str
    prefixes: tuple[str, ...]
    gauges: dict[str, tuple[str, ...]]
    counters: dict[str, tuple[str, ...]]
    histograms: dict[str, tuple[str, ...]]
    expected: tuple[str, ...]
    """Quantities whose absence is worth telling the user."""
    passed_over: tuple[str, ...]
    """The starts of names that are known and of no use here."""
    only_where: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    """For a quantity that is part of a metric: the label, and its values that count."""


VLLM = Dialect(
    name="vllm",
    prefixes=("vllm:", "vllm_", "ray_vllm:", "ray_vllm_"),
    gauges={
        "running": ("num_requests_running",),
        "waiting": ("num_requests_waiting",),
        "kv_usage": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    },
    counters={
        "prompt_tokens": ("prompt_tokens",),
        "output_tokens": ("generation_tokens",),
        "transferred_tokens": ("prompt_tokens_by_source",),
        "finished": ("request_success",),
        "aborted": ("request_success",),
        "refused": ("admission_rejections",),
        "preemptions": ("num_preemptions",),
        "prefix_queries": ("prefix_cache_queries", "gpu_prefix_cache_queries"),
        "prefix_hits": ("prefix_cache_hits", "gpu_prefix_cache_hits"),
        "drafts": ("spec_decode_num_drafts",),
        "draft_tokens": ("spec_decode_num_draft_tokens",),
        "accepted_tokens": ("spec_decode_num_accepted_tokens",),
    },
    histograms={
        "ttft": ("time_to_first_token_seconds",),
        # Despite its name, the older metric holds each gap between outputs.
        "itl": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
        "tpot": ("request_time_per_output_token_seconds",),
        "e2e": ("e2e_request_latency_seconds",),
        "queue": ("request_queue_time_seconds", "time_in_queue_requests"),
        "prefill": ("request_prefill_time_seconds",),
        "decode": ("request_decode_time_seconds",),
        "prompt_length": ("request_prompt_tokens",),
        "output_length": ("request_generation_tokens",),
    },
    only_where={
        "aborted": ("finished_reason", ("abort", "error")),
        "transferred_tokens": ("source", ("external_kv_transfer",)),
    },
    expected=(
        *("ttft", "itl", "tpot", "e2e", "queue", "prefill", "decode"),
        *("running", "waiting", "kv_usage", "prompt_tokens", "output_tokens", "finished", "preemptions"),
    ),
    passed_over=(
        *("avg_", "cache_config_info", "corrupted_requests", "cpu_", "engine_sleep_state", "estimated_", "external_"),
        *("gpu_prefix_cache_hit_rate", "iteration_tokens", "kv_block_", "kv_offload", "lora_requests_info", "mm_"),
        *("model_", "nixl_", "num_requests_kv_fetch", "num_requests_swapped", "num_requests_waiting_by_reason"),
        *("prompt_tokens_cached", "prompt_tokens_recomputed", "request_inference_time", "request_max_num"),
        *("request_num_preemptions", "request_params_", "request_prefill_kv", "request_render", "scheduler_total"),
        *("spec_decode_", "tokens_total"),
    ),
)

SGLANG = Dialect(
    name="sglang",
    prefixes=("sglang:", "sglang_"),
    gauges={"running": ("num_running_reqs",), "waiting": ("num_queue_reqs",), "kv_usage": ("token_usage",)},
    counters={
        "prompt_tokens": ("prompt_tokens",),
        "output_tokens": ("generation_tokens",),
        "finished": ("num_requests",),
        "aborted": ("num_aborted_requests",),
        "prefix_queries": ("prompt_tokens",),
        "prefix_hits": ("cached_tokens",),
    },
    histograms={
        "ttft": ("time_to_first_token_seconds",),
        "itl": ("inter_token_latency_seconds",),
        "tpot": ("time_per_output_token_seconds",),
        "e2e": ("e2e_request_latency_seconds",),
        "queue": ("queue_time_seconds",),
        "prompt_length": ("prompt_tokens_histogram",),
        "output_length": ("generation_tokens_histogram",),
    },
    expected=("ttft", "itl", "e2e", "queue", "running", "waiting", "kv_usage", "prompt_tokens", "output_tokens"),
    passed_over=(
        *("cache_hit_rate", "full_token_usage", "func_latency", "gen_throughput", "hicache_", "max_total_num_tokens"),
        *("num_pages", "num_used_tokens", "page_size", "pending_prealloc", "swa_token_usage"),
    ),
)

DIALECTS = (VLLM, SGLANG)
ENGINE_LABELS = ("model_name", "engine", "dp_rank", "ReplicaId", "WorkerId")
"""Labels that tell engines apart within one scrape."""
REPEATING_LABELS = ("tp_rank", "pp_rank")
"""SGLang can repeat one engine's figures for each of its shards."""
