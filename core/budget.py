"""The GPUBudget resource: a number of GPUs, and the InferenceSLOs that share them."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from phasetune.slo import Metadata, Model, Name

Gpus = Annotated[int, Field(strict=True, ge=0, le=10**6)]


class SloName(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Member(Model):
    namespace: Name
    name: Name | None = None


class Group(Model):
    name: Annotated[Name, Field(max_length=63)]
    priority: Annotated[int, Field(strict=True, ge=-(10**9), le=10**9)] = 0
    min_gpus: Gpus = 0
    slos: Annotated[tuple[Member, ...], Field(min_length=1, max_length=256)]


class BudgetSpec(Model):
    gpus: Gpus
    mode: Literal["Recommend", "Apply"] = "Recommend"
    groups: Annotated[tuple[Group, ...], Field(min_length=1, max_length=64)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups share a name; rename one")
        if (least := sum(group.min_gpus for group in self.groups)) > self.gpus:
            raise ValueError(f"the groups' minGpus add up to {least}; raise gpus or lower one")
        return self

    def group_of(self, slo: SloName) -> Group | None:
        """The first group that names it, or else the first that names its namespace."""
        for wanted in (slo, (slo.namespace, None)):
            for group in self.groups:
                if any((member.namespace, member.name) == wanted for member in group.slos):
                    return group
        return None


class GPUBudget(Model):
    api_version: Literal["phasetune.io/v1alpha1"]
    kind: Literal["GPUBudget"]
    metadata: Metadata = Metadata()
    spec: BudgetSpec
    status: dict[str, Any] | None = None
