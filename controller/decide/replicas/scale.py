"""Turns the pools' sizes into changes of their counts, or into advice where phasetune may not act."""

from phasetune.controller.decide.fleet import SetReplicas, Stage
from phasetune.controller.decide.replicas import sharing
from phasetune.controller.decide.replicas.limit import missing_pods
from phasetune.controller.decide.replicas.ownership import contested
from phasetune.controller.decide.replicas.sizing import size
from phasetune.controller.decide.situation import Journal, Situation
from phasetune.controller.decide.state import PoolState


def scale(
    seen: dict[str, Situation], before: dict[str, PoolState], most_gpus: int | None, journal: Journal
) -> tuple[dict[str, PoolState], list[SetReplicas], dict[str, tuple[Stage, ...]]]:
    sizings, pools, actions = {}, {}, []
    for name, situation in seen.items():
        sizings[name], pools[name] = size(situation, before[name])
    sizings = sharing.within_gpus(sizings, seen, most_gpus)
    moving = {name for name, each in sizings.items() if _may_move(seen[name], pools[name], each.replicas)}
    sizings = sharing.within_free_gpus(sizings, seen, most_gpus, moving)
    for name, sizing in sizings.items():
        desired, wanted = seen[name].view.desired, sizing.replicas
        scaling = pools[name].scaling.but(wanted=wanted, uncapped=sizing.uncapped, advised=sizing.advised)
        for trouble in filter(None, (contested(seen[name], scaling), missing_pods(seen[name], scaling))):
            journal.trouble(name, trouble)
        evidence = {"from": desired, "to": wanted, "need": round(sizing.need, 2)}
        if wanted == desired or not desired:  # Whoever scaled a pool to zero meant it.
            journal.drop(name, "replicas")
        elif name in moving:
            journal.record(name, "scale", f"{desired} to {wanted} replicas: {sizing.reason}", **evidence)
            actions.append(SetReplicas(name, wanted, desired))
            scaling = scaling.but(asked=wanted)
        else:
            reason = f"{wanted} replicas instead of {desired}: {sizing.reason}"
            reason += f"; with the recommended knobs, {sizing.advised} would do" if sizing.advised else ""
            journal.note(name, "replicas", str(wanted), "recommend", reason, **evidence)
        pools[name] = pools[name].but(scaling=scaling)
    # Scale-downs come first, so that the pools together never ask for more than the limit.
    actions.sort(key=lambda action: action.replicas - action.seen)
    return pools, actions, {name: each.stages for name, each in sizings.items()}


def _may_move(situation: Situation, state: PoolState, count: int) -> bool:
    paused = situation.pause is not None and count < situation.view.desired
    return situation.acts and situation.scales and not contested(situation, state.scaling) and not paused
