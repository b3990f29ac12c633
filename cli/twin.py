"""The files and flags of `calibrate` and `predict`, into the tuner's terms and back."""

import json
from dataclasses import dataclass
from pathlib import Path

from phasetune.cli.inputs import Sources
from phasetune.cli.show import Document, phases_json, verdict_json
from phasetune.errors import InputError
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.slo import Spec
from phasetune.sources.files import read_text
from phasetune.sources.traces import read_trace
from phasetune.tuner.economics import cost_per_million_tokens
from phasetune.tuner.predict import WhatIf, predict
from phasetune.tuner.profile import Profile, parse_profile
from phasetune.tuner.roofline import model_shape, roofline, stated_dtype
from phasetune.tuner.twin.simulate import Layout, Router
from phasetune.tuner.workload import Workload
from phasetune.units import format_duration

POOR_FIT = 0.2


def fitted(
    reading: Sources,
    sources: list[str],
    budgets: list[int] | None,
    caps: list[int] | None,
    kv: list[int] | None,
    prefix: int,
) -> Profile:
    from phasetune.tuner.calibrate import calibrate, observed_traits
    from phasetune.tuner.evidence import Run

    flags = {"--token-budget": budgets or [], "--batch-cap": caps or [], "--kv-tokens": kv or []}
    if any(len(values) not in (0, 1, len(sources)) for values in flags.values()):
        raise InputError(f"give each of {', '.join(flags)} once, or once for each of the {len(sources)} sources")
    groups = [[source] for source in sources] if any(len(values) > 1 for values in flags.values()) else [sources]
    runs = []
    for index, group in enumerate(groups):
        for observation in reading.read({"both": group})["both"]:
            stated = [values[index % len(values)] if values else None for values in flags.values()]
            settings = [given or known for given, known in zip(stated, _known_settings(observation), strict=True)]
            budget, cap, tokens = settings
            if not (budget and cap and tokens):
                lacking = [flag for flag, value in zip(flags, settings, strict=True) if not value]
                raise InputError(f"{observation.name} does not tell its settings; give {' and '.join(lacking)}")
            if observation.engine and observation.engine.ranks > 1:
                raise InputError(
                    f"{observation.name} covers {observation.engine.ranks} engines; calibrate on one alone"
                )
            runs.append(Run(observation, Knobs(budget, cap), prefix, observation.name.startswith("http"), tokens))
    return calibrate(runs, observed_traits(runs[0].observation, runs[0].kv_tokens or 0))


def _known_settings(observation: Observation) -> tuple[int | None, int | None, int | None]:
    knobs = observation.live.knobs if observation.live else None
    kv_tokens = observation.engine.kv_tokens if observation.engine else None
    return (knobs.token_budget, knobs.batch_cap, kv_tokens) if knobs else (None, None, kv_tokens)


def estimated(path: Path, gpu: str, gpus: int, dtype: str | None) -> Profile:
    text = read_text(path, 16 << 20)
    try:
        config = json.loads(text)
        return roofline(model_shape(config), gpu, gpus, dtype or stated_dtype(config))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def caveats(profile: Profile) -> list[str]:
    found = []
    if profile.rough:
        basis = "data sheets, not measurements" if "roofline" in profile.evidence else "scrapes alone"
        found.append(f"the profile is rough: it rests on {basis}")
    if poor := [phase for phase, error in profile.fit_error.items() if error > POOR_FIT]:
        found.append(
            f"the twin fits {', '.join(poor)} poorly; check the budget, cap, KV size and cached prefix it was given"
        )
    return found


def describe(profile: Profile) -> str:
    cost = profile.cost
    lines = [
        f"From {' and '.join(profile.evidence)}: a step takes {format_duration(cost.fixed + cost.weights)} up to "
        f"{cost.weights / cost.per_token:.0f} tokens, then {cost.per_token * 1e6:.3g} us a token. "
        f"The KV cache holds {profile.engine.kv_tokens:,} tokens."
    ]
    if profile.fit_error:
        lines.append(
            "Error of the fit: " + ", ".join(f"{phase} {error:.1%}" for phase, error in profile.fit_error.items())
        )
    if reach := profile.reach:
        lines.append(
            f"The evidence reaches steps of {reach.step_tokens:,} tokens and prompts of {reach.prompt_tokens:,}."
        )
    return "\n".join(lines + [f"Note: {caveat}." for caveat in caveats(profile)])


@dataclass(frozen=True)
class Question:
    profile: Profile
    workload: Workload
    router: Router
    notes: list[str]

    @classmethod
    def read(cls, profile_file: Path, trace_file: Path, prefix: int, what_if: WhatIf, router: Router) -> "Question":
        profile, trace = parse_profile(read_text(profile_file, 1 << 20), str(profile_file)), read_trace(trace_file)
        if not trace.requests:
            raise InputError(trace.notes[0])
        notes = trace.notes + caveats(profile)
        if profile.cached_prefix and not prefix:
            notes.append(
                f"the profile was fitted with --cached-prefix {profile.cached_prefix}; this trace is taken to have none"
            )
        return cls(*what_if.applied(profile, Workload.of(trace.requests, prefix)), router, notes)


def prediction_json(question: Question, layout: Layout, spec: Spec | None) -> Document:
    profile, workload = question.profile, question.workload
    prediction = predict(profile, workload, layout, question.router)
    tokens_per_second = float(workload.output.sum() / (workload.arrival + prediction.outcome.samples("e2e")).max())
    document: Document = {"evidence": list(profile.evidence), "phases": phases_json(prediction.phases)}
    document |= verdict_json(prediction.verdict(spec.objectives.all())) if spec else {}
    document |= {"outputTokensPerSecond": tokens_per_second, "preemptions": prediction.outcome.preemptions}
    if spec and spec.gpus.price_per_hour is not None:
        gpus = sum(
            pool.replicas * (spec.pool(pool.role).gpus_per_replica or profile.gpus_per_replica) for pool in layout
        )
        document["costPerMillionTokens"] = cost_per_million_tokens(gpus * spec.gpus.price_per_hour, tokens_per_second)
    remarks = [f"vLLM will not start with {p.knobs}" for p in layout if p.knobs.batch_cap > p.knobs.token_budget]
    if len(layout) > 1:
        transfer = profile.engine.kv_transfer_seconds_per_token * 1e6
        remarks.append(f"KV transfer is taken to be {transfer:.3g} us a token, not measured; --kv-transfer sets it")
    return document | {
        "kvTokens": profile.engine.kv_tokens,
        "boundBy": prediction.bound_by,
        "rough": profile.rough,
        "outside": prediction.outside,
        "notes": question.notes + prediction.outside + remarks,
    }
