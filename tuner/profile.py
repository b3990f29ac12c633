"""A profile: what the twin knows of one model on one GPU, and how far that knowledge reaches."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError

from phasetune.errors import InputError, first_problem
from phasetune.stored import Stored
from phasetune.tuner.cost.step import Seconds, StepCost

Count = Annotated[int, Field(ge=1, le=10**10)]


class EngineTraits(Stored):
    kv_tokens: Count
    block_size: Count = 16
    chunked_prefill: bool = True
    async_scheduling: bool = True
    reserves_prompt: bool = True
    """Newer vLLM admits a request only if its whole prompt fits in the KV cache."""
    prefix_caching: bool = True
    kv_gain: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Extra room in the KV cache, as a share of it, from prefixes that requests share without the trace saying so."""
    front_end_seconds: Seconds = 0.0
    draft_tokens: Annotated[int, Field(ge=0, le=1000)] = 0
    accepted_tokens: Annotated[float, Field(ge=0)] = 0.0
    """Drafts accepted per decode step, on average."""
    kv_transfer_seconds_per_token: Seconds = 1e-5


class Reach(Stored):
    """The most that the evidence held."""

    step_tokens: int
    running: int
    context_tokens: int
    prompt_tokens: int


class Profile(Stored):
    version: Literal[1] = 1
    evidence: tuple[str, ...]
    """Of `metrics`, `spans` and `live`; or `roofline`, which is no measurement."""
    cost: StepCost
    alternatives: tuple[StepCost, ...] = ()
    """Other costs that explain the evidence about as well."""
    engine: EngineTraits
    fit_error: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """By phase, the twin's worst relative error on the percentiles that it was fitted on."""
    reach: Reach | None = None
    cached_prefix: int = 0
    gpus_per_replica: Count = 1

    @property
    def rough(self) -> bool:
        return bool({"roofline", "metrics"} & set(self.evidence))


def parse_profile(text: str, source: str) -> Profile:
    try:
        return Profile.model_validate_json(text)
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("version",):
            raise InputError(f"{source}: written by a newer phasetune; upgrade, or calibrate again") from None
        raise InputError(f"{source}: not a profile ({first_problem(error)}); make one with calibrate") from None
