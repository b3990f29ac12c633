"""`predict`."""

from typing import Annotated, Literal

import typer

from phasetune.cli.common import (
    Json,
    SloFile,
    SloName,
    count_option,
    number_option,
    seconds,
)
from phasetune.cli.trace_flags import with_trace_flags
from phasetune.cli.twin_options import (
    Accepted,
    CachedPrefix,
    Drafts,
    Fp8,
    HitRate,
    KvTokens,
    Load,
    NoChunking,
    ProfileFile,
    Router,
    Speedup,
    TraceFile,
    Transfer,
)
from phasetune.sources.options import NO_OPTIONS, TraceOptions


def _seconds(text: str | None, flag: str) -> float:
    """With or without a unit."""
    return 0.0 if text is None else seconds(text + "s" * text[-1:].isdigit(), flag)


@with_trace_flags
def predict(
    profile: ProfileFile,
    trace: TraceFile,
    token_budget: Annotated[int, count_option("--max-num-batched-tokens.")],
    batch_cap: Annotated[int, count_option("--max-num-seqs.")],
    replicas: Annotated[int | None, count_option("In one pool. Default: 1.", most=4096)] = None,
    prefill_replicas: Annotated[int | None, count_option("With --decode-replicas.", most=4096)] = None,
    decode_replicas: Annotated[int | None, count_option("With --prefill-replicas.", most=4096)] = None,
    decode_token_budget: Annotated[int | None, count_option("Where the decode pool's differs.")] = None,
    decode_batch_cap: Annotated[int | None, count_option("Where the decode pool's differs.")] = None,
    step_time: Annotated[str | None, typer.Option(metavar="SECONDS", help="Pace steps, like 0.03 or 30ms.")] = None,
    prompt_order: Annotated[Literal["arrival", "shortest"], typer.Option(help="Which prompt goes first.")] = "arrival",
    overtake_limit: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="With shortest. Default: the SLO's, or 10s.")
    ] = None,
    ageing: Annotated[float | None, number_option("With shortest: work that a second's wait is worth.", 0, 1e6)] = None,
    kv_tokens: KvTokens = None,
    cached_prefix: CachedPrefix = 0,
    router: Router = "round-robin",
    load: Load = 1.0,
    fp8_kv: Fp8 = False,
    prefix_hit_rate: HitRate = None,
    attention_speedup: Speedup = 1.0,
    no_chunked_prefill: NoChunking = False,
    draft_tokens: Drafts = None,
    accepted_tokens: Accepted = None,
    kv_transfer: Transfer = None,
    slo: SloFile = None,
    name: SloName = None,
    as_json: Json = False,
    trace_options: TraceOptions = NO_OPTIONS,
) -> None:
    """Predict the latency of a trace at one setting."""
    from phasetune.cli import questions
    from phasetune.cli.show import show
    from phasetune.errors import InputError
    from phasetune.knobs import DEFAULT_AGEING, Knobs
    from phasetune.slo import OVERTAKE_SECONDS
    from phasetune.sources.files import read_slo
    from phasetune.tuner.twin.predict import WhatIf
    from phasetune.tuner.twin.simulate import PoolSetting, one_pool

    spec, order = read_slo(slo, name).spec if slo else None, ()
    if prompt_order == "shortest":
        usual = spec.longest_overtaking if spec else OVERTAKE_SECONDS
        limit = _seconds(overtake_limit, "--overtake-limit") or usual
        order = limit, DEFAULT_AGEING if ageing is None else ageing  # type: ignore[assignment]
    elif overtake_limit or ageing is not None:
        raise InputError("--overtake-limit and --ageing need --prompt-order shortest")
    knobs = Knobs(token_budget, batch_cap, _seconds(step_time, "--step-time"), *order)
    if knobs.pacing and (prefill_replicas or decode_replicas):
        raise InputError("engines with a KV connector keep the fixed budget; leave out --step-time and --prompt-order")
    if prefill_replicas and decode_replicas and not replicas:
        decode_knobs = Knobs(decode_token_budget or token_budget, decode_batch_cap or batch_cap)
        layout = PoolSetting("prefill", prefill_replicas, knobs), PoolSetting("decode", decode_replicas, decode_knobs)
    elif prefill_replicas or decode_replicas or decode_token_budget or decode_batch_cap:
        raise InputError("give --replicas, or else both --prefill-replicas and --decode-replicas")
    else:
        layout = one_pool(knobs, replicas or 1)  # type: ignore[assignment]
    transfer = seconds(kv_transfer, "--kv-transfer") if kv_transfer else None
    what_if = WhatIf(
        load,
        kv_tokens,
        fp8_kv,
        prefix_hit_rate,
        attention_speedup,
        no_chunked_prefill,
        draft_tokens,
        accepted_tokens,
        transfer,
    )
    question = questions.Question.read(profile, trace, cached_prefix, what_if, router, trace_options)
    document = questions.prediction_json(question, layout, spec)
    show(document, as_json)
    if not as_json:
        print("; ".join(f"{phase} is bound by {bound}" for phase, bound in document["boundBy"].items()))
