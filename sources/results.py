"""The result files of `vllm bench serve` and GuideLLM, as requests measured at the client."""

from typing import Any

from phasetune.errors import InputError
from phasetune.requests import Request
from phasetune.sources import cells


def is_result(document: Any) -> bool:
    return isinstance(document, dict) and bool({"benchmarks", "input_lens", "request_throughput"} & document.keys())


def result_requests(document: dict[str, Any], source: str) -> list[Request]:
    tool, read = ("GuideLLM", _guidellm) if "benchmarks" in document else ("vllm bench serve", _vllm_bench)
    try:
        return read(document)
    except KeyError as error:
        fix = "keep its requests in the report" if tool == "GuideLLM" else "run a current one with --save-detailed"
        raise InputError(f"{source}: this {tool} result has no {error}; {fix}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{source}: not a well-formed {tool} result: {error}") from None


def _measured(start: Any, prompt: Any, output: Any, ttft: Any, decode: Any, failed: bool) -> Request:
    request = Request(cells.number(start), max(1, cells.count(prompt)), max(1, cells.count(output)), failed=failed)
    if failed or ttft is None:
        return request
    ttft, decode = cells.number(ttft), cells.number(decode)
    if min(ttft, decode) < 0:
        raise ValueError("a request has a negative time")
    return request._replace(ttft=ttft, decode=decode, e2e=ttft + decode)


def _vllm_bench(result: dict[str, Any]) -> list[Request]:
    columns = [result[name] for name in ("start_times", "input_lens", "output_lens", "ttfts", "itls")]
    errors = result.get("errors") or [""] * len(columns[0])
    return [
        _measured(start, prompt, output, ttft, sum(gaps), bool(error) or not output)
        for start, prompt, output, ttft, gaps, error in zip(*columns, errors, strict=True)
    ]


def _guidellm(report: dict[str, Any]) -> list[Request]:
    requests = []
    for benchmark in report["benchmarks"]:
        for outcome in ("successful", "errored", "incomplete"):
            for stats in benchmark["requests"].get(outcome) or ():
                start = stats.get("request_start_time") or stats.get("start_time")
                if start is None and outcome != "successful":
                    continue
                ttft_ms, latency = stats.get("time_to_first_token_ms"), stats.get("request_latency")
                ttft = None if ttft_ms is None or latency is None else ttft_ms / 1000
                decode = None if ttft is None else max(0.0, latency - ttft)
                # An incomplete request was cut short by the end of the benchmark: load, but no failure.
                timed = ttft if outcome == "successful" else None
                prompt, output = stats["prompt_tokens"] or 0, stats["output_tokens"] or 0
                requests.append(_measured(start, prompt, output, timed, decode, outcome == "errored"))
    return requests
