"""Fits the pools' wishes into the GPUs that the SLO allows and the cluster has."""

from collections.abc import Collection
from dataclasses import replace

from phasetune.controller.decide.fleet import Trouble
from phasetune.controller.decide.replicas import Wish, replica_bounds
from phasetune.controller.decide.situation import Journal, Situation
from phasetune.slo import Spec


def within_gpus(spec: Spec, wishes: dict[str, Wish], seen: dict[str, Situation], journal: Journal) -> dict[str, Wish]:
    # A pool that phasetune does not scale takes its GPUs first.
    fixed = [name for name, situation in seen.items() if situation.view.scalable and not situation.scales]
    taken = sum(seen[name].view.desired * seen[name].view.gpus_per_replica for name in fixed)
    movable = {name: each for name, each in wishes.items() if name not in fixed}
    if spec.gpus.max:
        movable = _share_out(movable, seen, spec.gpus.max - taken, f"gpus.max is {spec.gpus.max}")
    if (available := _available_gpus(seen, journal)) is not None:
        movable = _share_out(movable, seen, available - taken, f"the cluster has room for {available} GPUs", firm=False)
    return wishes | movable


def _share_out(
    wishes: dict[str, Wish], situations: dict[str, Situation], gpus: int, why: str, firm: bool = True
) -> dict[str, Wish]:
    """Takes replicas from whichever pool is best off, until the wishes fit in `gpus`.

    Only a `firm` limit takes a running replica from a pool that must not shrink.
    """

    def least(name: str) -> int:
        view = situations[name].view
        running = view.desired - view.unschedulable if wishes[name].held and not firm else 0
        return max(replica_bounds(situations[name])[0], running)

    wishes = dict(wishes)
    while sum(each.replicas * situations[name].view.gpus_per_replica for name, each in wishes.items()) > gpus:
        spare = [name for name, each in wishes.items() if each.replicas > least(name)]
        if not spare:
            break
        # A pool that must not shrink gives up a scale-up, and beyond that only what no other pool can.
        name = max(
            spare,
            key=lambda name: (
                wishes[name].replicas > situations[name].view.desired or not wishes[name].held,
                (wishes[name].replicas - 1) / max(wishes[name].need, 1e-9),
            ),
        )
        reason = wishes[name].reason.removeprefix(f"{why}; ")
        wishes[name] = replace(wishes[name], replicas=wishes[name].replicas - 1, reason=f"{why}; {reason}")
    return wishes


def _available_gpus(seen: dict[str, Situation], journal: Journal) -> int | None:
    """While pods wait for GPUs: those that the pools hold, to be shared out between them.

    A lone pool has nobody to share with, and its waiting pods are what makes a cluster autoscaler add nodes.
    """
    waiting = {name: situation.view for name, situation in seen.items() if situation.view.unschedulable}
    for name, view in waiting.items():
        journal.trouble(name, Trouble("OutOfGpus", f"{view.unschedulable} replica(s) stay Pending for lack of GPUs"))
    if not waiting or len(seen) == 1:
        return None
    return sum((each.view.desired - each.view.unschedulable) * each.view.gpus_per_replica for each in seen.values())


def within_free_gpus(wishes: dict[str, Wish], seen: dict[str, Situation], moving: Collection[str]) -> dict[str, Wish]:
    """A scale-up must not count on GPUs that the other pool should give up and may not, as during a pause."""
    counts = {name: wish.replicas if name in moving else seen[name].view.desired for name, wish in wishes.items()}
    within = dict(wishes)
    for name in moving:
        situation, limit = seen[name], seen[name].spec.gpus.max
        if limit:
            free = limit - sum(
                count * seen[other].view.gpus_per_replica for other, count in counts.items() if other != name
            )
            least = max(situation.view.desired, replica_bounds(situation)[0])
            if (most := max(least, free // situation.view.gpus_per_replica)) < wishes[name].replicas:
                within[name] = replace(
                    wishes[name], replicas=most, reason=f"gpus.max is {limit}; {wishes[name].reason}"
                )
    return within
