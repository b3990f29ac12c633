"""The time of one forward pass."""

from typing import Annotated, Any, Self

from pydantic import Field

from phasetune.stored import Stored

Seconds = Annotated[float, Field(ge=0, le=1e3)]


class StepCost(Stored):
    """A step takes fixed + max(weights, per_token * tokens) + the cached tokens read + the attention pairs."""

    fixed: Seconds
    weights: Annotated[float, Field(gt=0, le=1e3)]
    per_token: Annotated[float, Field(gt=0, le=1e3)]
    per_cached_token: Seconds
    per_attention_pair: Seconds

    def terms(self) -> tuple[float, float, float, float, float]:
        return self.fixed, self.weights, self.per_token, self.per_cached_token, self.per_attention_pair

    @classmethod
    def of(cls, terms: Any) -> Self:
        return cls(**{name: float(term) for name, term in zip(cls.model_fields, terms, strict=True)})
