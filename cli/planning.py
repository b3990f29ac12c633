"""`calibrate`, `predict` and `plan`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from phasetune.cli.common import (
    Interval,
    Json,
    Model,
    Seed,
    SloFile,
    SloName,
    count_option,
    number_option,
    print_json,
    say,
    seconds,
)

ProfileFile = Annotated[Path, typer.Option("--profile", metavar="FILE", help="From calibrate.")]
TraceFile = Annotated[Path, typer.Option("--trace", metavar="FILE", help="The requests.")]
KvTokens = Annotated[int | None, count_option("KV cache size per replica. Default: the profile's.")]
CachedPrefix = Annotated[int, count_option("Every prompt starts with this many cached tokens.", least=0)]
Router = Annotated[Literal["round-robin", "least-requests", "random"], typer.Option(help="How requests are spread.")]
Load = Annotated[float, number_option("What if: this many times the load.", 1e-3, 1e4)]
Fp8 = Annotated[bool, typer.Option("--fp8-kv", help="What if: an FP8 KV cache in place of a 16-bit one.")]
HitRate = Annotated[float | None, number_option("What if: this share of each prompt is cached.", 0, 1)]
Speedup = Annotated[float, number_option("What if: decode attention this many times faster.", 0.01, 1000)]
NoChunking = Annotated[bool, typer.Option("--no-chunked-prefill", help="What if: chunking is off.")]
Drafts = Annotated[int | None, count_option("What if: speculation with this many draft tokens.", 0, 64)]
Accepted = Annotated[float | None, number_option("Drafts accepted per step, on average.", 0, 64)]
Transfer = Annotated[str | None, typer.Option(metavar="DURATION", help="KV transfer time per token, like 10us.")]


def calibrate(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PROFILE", help="Where to write the profile.")],
    sources: Annotated[list[str] | None, typer.Argument(metavar="SOURCE...", help="URLs, traces or scrapes.")] = None,
    token_budget: Annotated[list[int] | None, count_option("The engine's; or one for each source.")] = None,
    batch_cap: Annotated[list[int] | None, count_option("The engine's; or one for each source.")] = None,
    kv_tokens: Annotated[list[int] | None, count_option("The engine's KV cache size; or one for each source.")] = None,
    cached_prefix: CachedPrefix = 0,
    interval: Interval = None,
    watch: Annotated[str | None, typer.Option(metavar="DURATION", help="Watch URLs for this long first.")] = None,
    model: Model = None,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="No data: estimate from a config.json.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="With --model-config, like h100-80gb.")] = None,
    dtype: Annotated[str | None, typer.Option(help="With --model-config: bf16, fp8, int8 or int4 weights.")] = None,
    gpus_per_replica: Annotated[int, count_option("Tensor parallelism.", most=1024)] = 1,
    as_json: Json = False,
) -> None:
    """Fit the twin to an engine's telemetry, and write a profile."""
    from phasetune.cli import twin
    from phasetune.cli.inputs import Sources
    from phasetune.errors import InputError
    from phasetune.sources.files import write_text

    if sources and not model_config and not gpu:
        reading = Sources(seconds(interval, "--interval") if interval else None, model)
        reading.watch = seconds(watch, "--watch") if watch else None
        profile = twin.fitted(reading, sources, token_budget, batch_cap, kv_tokens, cached_prefix)
        profile = profile.but(gpus_per_replica=gpus_per_replica)
        for note in reading.notes:
            say(f"note: {note}")
    elif model_config and gpu and not sources:
        profile = twin.estimated(model_config, gpu, gpus_per_replica, dtype)
    else:
        raise InputError("give sources to fit to, or else --model-config and --gpu for a rough estimate")
    write_text(output, profile.to_json())
    if as_json:
        print_json(profile.model_dump(mode="json", by_alias=True))
    else:
        print(f"{twin.describe(profile)}\nWrote {output}")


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
) -> None:
    """Predict the latency of a trace at one setting."""
    from phasetune.cli import twin
    from phasetune.cli.show import show
    from phasetune.errors import InputError
    from phasetune.knobs import Knobs
    from phasetune.sources.files import read_slo
    from phasetune.tuner.predict import WhatIf
    from phasetune.tuner.twin.simulate import PoolSetting, one_pool

    knobs = Knobs(token_budget, batch_cap)
    if prefill_replicas and decode_replicas and not replicas:
        decode_knobs = Knobs(decode_token_budget or token_budget, decode_batch_cap or batch_cap)
        layout = PoolSetting("prefill", prefill_replicas, knobs), PoolSetting("decode", decode_replicas, decode_knobs)
    elif prefill_replicas or decode_replicas or decode_token_budget or decode_batch_cap:
        raise InputError("give --replicas, or else both --prefill-replicas and --decode-replicas")
    else:
        layout = one_pool(knobs, replicas or 1)  # type: ignore[assignment]
    spec = read_slo(slo, name).spec if slo else None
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
    document = twin.prediction_json(twin.Question.read(profile, trace, cached_prefix, what_if, router), layout, spec)
    show(document, as_json)
    if not as_json:
        print("; ".join(f"{phase} is bound by {bound}" for phase, bound in document["boundBy"].items()))


def plan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An InferenceSLO.")],
    profile: ProfileFile,
    trace: TraceFile,
    name: SloName = None,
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
    api_price: Annotated[float | None, number_option("Per million output tokens, to compare with.", 1e-6)] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the plan as a page with plots.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find the cheapest settings that meet an SLO on a trace."""
    from phasetune.cli import plans, twin
    from phasetune.sources.files import read_slo, write_text
    from phasetune.tuner.predict import WhatIf

    slo = read_slo(file, name)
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
    document = plans.plan_json(
        slo.spec, twin.Question.read(profile, trace, cached_prefix, what_if, router), seed, api_price
    )
    plans.show_plan(document, as_json)
    if html:
        write_text(html, plans.plan_html(slo.metadata.name, document))
        say(f"Wrote {html}")
