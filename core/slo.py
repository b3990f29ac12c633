"""The InferenceSLO resource."""

import math
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from phasetune.knobs import Knobs
from phasetune.requests import PROMPT_BOUNDS, Prompts, phase_label
from phasetune.units import format_duration, format_percentile, parse_duration, parse_percentile

Mode = Literal["Observe", "Recommend", "Apply"]
Role = Literal["both", "prefill", "decode"]
ALL_PROMPTS = Prompts()
OVERTAKE_TARGETS, OVERTAKE_SECONDS = 5, 10.0
"""The default limit: so many times the tightest TTFT target, or without one so many seconds."""


class Objective(NamedTuple):
    phase: str
    quantile: float
    target: float
    prompts: Prompts = ALL_PROMPTS

    def __repr__(self) -> str:
        """Stored studies carry a digest of this."""
        prompts = f", prompts={self.prompts!r}" * self.ranged
        return f"Objective(phase={self.phase!r}, quantile={self.quantile!r}, target={self.target!r}{prompts})"

    @property
    def ranged(self) -> bool:
        return any(self.prompts)

    @property
    def series(self) -> str:
        return self.prompts.series(self.phase)

    @property
    def name(self) -> str:
        return f"{phase_label(self.phase)} {format_percentile(self.quantile)} {self.prompts}".strip()


def http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{url!r} is not a URL; write it like http://127.0.0.1:8000")
    return url.rstrip("/")


def _percentile(text: str) -> str:
    parse_percentile(text)
    return text


def _rising(targets: dict[str, float]) -> dict[str, float]:
    if not targets:
        raise ValueError("has no target; add one, like {p95: 1s}")
    for lower, higher in pairwise(sorted(targets, key=parse_percentile)):
        if targets[higher] < targets[lower]:
            raise ValueError(
                f"{higher} ({format_duration(targets[higher])}) is tighter than {lower} "
                f"({format_duration(targets[lower])}); raise {higher} or lower {lower}"
            )
    return targets


def _cron(text: str) -> str:
    try:
        if len(text.split()) != 5:
            raise CronSimError("It needs five fields")
        CronSim(text, datetime(2000, 1, 1))
    except CronSimError as error:
        raise ValueError(f"{text!r} is not a cron expression ({error}); write it like '0 8 * * 1-5'") from None
    return text


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; write it like Europe/Berlin") from None
    return name


def _prompt_bound(tokens: int) -> int:
    if tokens not in PROMPT_BOUNDS:
        nearest = min(PROMPT_BOUNDS, key=lambda bound: abs(bound - tokens))
        raise ValueError(f"sidecars keep TTFT by powers of two from 256 to {PROMPT_BOUNDS[-1]}; write {nearest}")
    return tokens


def _window(seconds: float) -> float:
    if not 30 <= seconds <= 3600:
        raise ValueError("must lie between 30s and 1h")
    return seconds


def _idle_time(seconds: float) -> float:
    if seconds < 60:
        raise ValueError("must be 1m or more")
    return seconds


def _duration(text: Any) -> float:
    """Without days, which Kubernetes cannot compare."""
    seconds = parse_duration(text)
    if not re.fullmatch(DURATION_PATTERN, str(text)) or len(str(text)) > 32:
        raise ValueError(f"{text!r} is not a duration; write it like 250ms, 1.5s, 5m or 24h")
    return seconds


DURATION_PATTERN = r"^(([0-9]+([.][0-9]+)?|[.][0-9]+) ?(us|µs|ms|s|m|h))+$"
Duration = Annotated[
    float, BeforeValidator(_duration), WithJsonSchema({"type": "string", "pattern": DURATION_PATTERN, "maxLength": 32})
]
Count = Annotated[int, Field(strict=True, ge=1, le=10**9)]
Name = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
Targets = Annotated[
    dict[Annotated[str, AfterValidator(_percentile)], Duration], Field(max_length=8), AfterValidator(_rising)
]


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, allow_inf_nan=False)


PromptBound = Annotated[
    int,
    Field(strict=True),
    AfterValidator(_prompt_bound),
    WithJsonSchema({"type": "integer", "enum": [*PROMPT_BOUNDS]}),
]


class PromptRange(Model):
    above: PromptBound | None = None
    up_to: PromptBound | None = None
    ttft: Targets

    @model_validator(mode="after")
    def _a_range(self) -> Self:
        if not any(self.prompts) or (self.above or 0) >= (self.up_to or math.inf):
            raise ValueError("holds all prompts or none; give upTo, above, or both with above the smaller")
        return self

    @property
    def prompts(self) -> Prompts:
        return Prompts(self.above or 0, self.up_to or 0)


class Objectives(Model):
    ttft: Targets | None = None
    tpot: Targets | None = None
    itl: Targets | None = None
    e2e: Targets | None = Field(None, alias="e2e")
    queue: Targets | None = None
    by_prompt_tokens: Annotated[tuple[PromptRange, ...], Field(max_length=4)] = ()

    @model_validator(mode="after")
    def _some(self) -> Self:
        if not self.all():
            raise ValueError("is empty; add one, like ttft: {p95: 1s}")
        if len({each.prompts for each in self.by_prompt_tokens}) < len(self.by_prompt_tokens):
            raise ValueError("byPromptTokens names one range twice; put its targets together")
        return self

    def all(self) -> tuple[Objective, ...]:
        groups = [(phase, targets, ALL_PROMPTS) for phase, targets in self if phase != "by_prompt_tokens"]
        groups += [("ttft", each.ttft, each.prompts) for each in self.by_prompt_tokens]
        return tuple(
            Objective(phase, parse_percentile(percentile), target, prompts)
            for phase, targets, prompts in groups
            for percentile, target in (targets or {}).items()
        )


def objectives_document(objectives: Sequence[Objective]) -> dict[str, Any]:
    """As an SLO file has them."""
    groups: dict[Prompts, dict[str, Any]] = {ALL_PROMPTS: {}}
    for phase, quantile, target, prompts in objectives:
        groups.setdefault(prompts, {}).setdefault(phase, {})[format_percentile(quantile)] = f"{target:f}s"
    whole = groups.pop(ALL_PROMPTS)
    ranges = [{"above": each.above or None, "upTo": each.up_to or None} | groups[each] for each in groups]
    return whole | ({"byPromptTokens": ranges} if ranges else {})


class Range(Model):
    min: Count | None = None
    max: Count | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min and self.max and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them or raise max")
        return self

    def bounds(self, default_min: int, default_max: int) -> tuple[int, int]:
        """A default gives way to a value that the user wrote."""
        high = self.max or max(default_max, self.min or 1)
        return self.min or min(default_min, high), high


class Replicas(Range):
    min: Annotated[int, Field(strict=True, ge=0, le=10**9)] | None = None


class Idle(Model):
    after: Annotated[Duration, AfterValidator(_idle_time)]
    wake_query: Annotated[str, Field(min_length=1, max_length=2000)] | None = None
    wake_annotation: Annotated[bool, Field(strict=True)] = False


class Gpus(Model):
    max: Count | None = None
    price_per_hour: Annotated[float, Field(strict=True, ge=0)] | None = None


class TargetRef(Model):
    api_version: Annotated[str, Field(max_length=320, pattern=r"^([a-z0-9][-a-z0-9.]*/)?v[a-z0-9]+$")] | None = None
    kind: Annotated[str, Field(max_length=63, pattern=r"^[A-Z][A-Za-z0-9]*$")]
    name: Name


class Endpoint(Model):
    url: Annotated[str, AfterValidator(http_url)]
    live_dir: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class Launch(Model):
    token_budget: Count
    batch_cap: Count


class RouterQueue(Model):
    service: Name
    port: Annotated[int, Field(strict=True, ge=1, le=65535)]
    metric: Annotated[str, Field(pattern=r"^[a-zA-Z_:][a-zA-Z0-9_:]*$")]


class Schedule(Model):
    cron: Annotated[str, AfterValidator(_cron)]
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    duration: Duration
    min_replicas: Count | None = None
    pool: Name | None = None
    freeze_knobs: Annotated[bool, Field(strict=True)] = False

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not self.min_replicas and not self.freeze_knobs:
            raise ValueError("does nothing; add minReplicas or freezeKnobs: true")
        return self

    def covers(self, time: float) -> bool:
        since = datetime.fromtimestamp(time - self.duration, ZoneInfo(self.time_zone))
        start = next(CronSim(self.cron, since), None)
        return start is not None and start.timestamp() <= time


class Pool(Model):
    name: Name = "main"
    role: Role = "both"
    target_ref: TargetRef | None = None
    endpoints: tuple[Endpoint, ...] = ()
    gpus_per_replica: Count | None = None
    manage: Annotated[tuple[Literal["knobs", "replicas", "order"], ...], Field(max_length=16)] = ("knobs", "replicas")
    replicas: Replicas = Replicas()
    token_budget: Range = Range()
    batch_cap: Range = Range()
    spare_replicas: Annotated[int, Field(strict=True, ge=0, le=1000)] = 0
    launch: Launch | None = None
    router_queue: RouterQueue | None = None

    @property
    def stated_knobs(self) -> Knobs | None:
        return Knobs(self.launch.token_budget, self.launch.batch_cap) if self.launch else None

    @model_validator(mode="before")
    @classmethod
    def _named_for_its_role(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("role") in ("prefill", "decode"):
            return {"name": value["role"], **value}
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.target_ref and self.endpoints:
            raise ValueError("has both targetRef and endpoints; keep targetRef in a cluster, endpoints outside one")
        for field in ("url", "live_dir"):
            values = [value for endpoint in self.endpoints if (value := getattr(endpoint, field))]
            if len(set(values)) < len(values):
                raise ValueError(f"two endpoints share one {to_camel(field)}; give each engine its own")
        if "order" in self.manage and "knobs" not in self.manage:
            raise ValueError("manages order, which is set together with the knobs; add knobs to manage")
        if self.token_budget.max and (self.batch_cap.min or 1) > self.token_budget.max:
            raise ValueError("batchCap.min is above tokenBudget.max, and vLLM needs a budget of at least the cap")
        return self


def _layout(pools: tuple[Pool, ...]) -> tuple[Pool, ...]:
    if sorted(pool.role for pool in pools) not in (["both"], ["decode", "prefill"]):
        raise ValueError("must be one pool of role both, or one of role prefill and one of role decode")
    if len({pool.name for pool in pools}) < len(pools):
        raise ValueError("two pools share a name; rename one")
    return pools


class Spec(Model):
    objectives: Objectives
    window: Annotated[Duration, AfterValidator(_window)] = 300.0
    mode: Mode = "Recommend"
    headroom: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    overtake_limit: Duration | None = None
    gpus: Gpus = Gpus()
    pools: Annotated[tuple[Pool, ...], Field(max_length=2), AfterValidator(_layout)] = (Pool(),)
    schedules: Annotated[tuple[Schedule, ...], Field(max_length=32)] = ()
    idle: Idle | None = None

    @model_validator(mode="after")
    def _can_wake(self) -> Self:
        if {pool.replicas.min == 0 for pool in self.pools} != {self.idle is not None}:
            raise ValueError("scaling to zero takes both idle.after and replicas.min: 0 in every pool; add the other")
        scheduled = any(schedule.min_replicas for schedule in self.schedules)
        if self.idle and not (self.idle.wake_query or self.idle.wake_annotation or scheduled):
            raise ValueError(
                "nothing would wake it from zero replicas; add idle.wakeQuery, idle.wakeAnnotation: true, "
                "or a schedule with minReplicas"
            )
        return self

    @model_validator(mode="after")
    def _affordable(self) -> Self:
        least = sum((pool.replicas.min or 1) * (pool.gpus_per_replica or 1) for pool in self.pools)
        if self.gpus.max and least > self.gpus.max:
            raise ValueError(f"the pools' minimum replicas need {least} GPUs; raise gpus.max or lower replicas.min")
        for schedule in self.schedules:
            if schedule.pool not in (None, *(pool.name for pool in self.pools)):
                raise ValueError(f"a schedule names the pool {schedule.pool}, which is not among pools")
        return self

    @property
    def longest_overtaking(self) -> float:
        """For how long a prompt may be overtaken, where a pool manages the order."""
        targets = [OVERTAKE_TARGETS * each.target for each in self.objectives.all() if each.phase == "ttft"]
        return min(round(self.overtake_limit or min(targets, default=OVERTAKE_SECONDS), 6), 1e6)

    def pool(self, role: Role) -> Pool:
        """The pool of that role, or else the pool whose limits stand in for it."""
        return next((pool for pool in self.pools if pool.role == role), self.pools[-1])


class Metadata(Model):
    # The API server adds fields of its own here.
    model_config = ConfigDict(extra="ignore")

    name: Name = "default"
    namespace: Name | None = None


class InferenceSLO(Model):
    api_version: Literal["phasetune.io/v1alpha1"]
    kind: Literal["InferenceSLO"]
    metadata: Metadata = Metadata()
    spec: Spec
    status: dict[str, Any] | None = None
