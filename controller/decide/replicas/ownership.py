"""Who set the replica count. A person's scale-up is kept, and repeated resets are yielded to."""

from phasetune.controller.decide.fleet import Trouble
from phasetune.controller.decide.situation import Situation
from phasetune.controller.decide.state import Scaling

MEMORY_SECONDS = 3600.0
REVERTS_TO_YIELD = 2


def follow_count(situation: Situation, scaling: Scaling, write_failed: bool) -> tuple[Scaling, bool]:
    """Also whether someone else has changed it. phasetune's own change is remembered only here, once it is made."""
    view, now = situation.view, situation.now
    reverts, expected = tuple(time for time in scaling.reverts if now - time < MEMORY_SECONDS), scaling.seen
    if scaling.asked is not None and not write_failed:
        scaling, expected = scaling.but(acted_at=now, replaced=scaling.seen), scaling.asked
    if scaling.seen not in (None, view.desired):
        scaling = scaling.but(changed_at=now)
    foreign = bool(expected not in (None, view.desired) and view.last_scaler and not view.scaled_by and situation.acts)
    if foreign:
        raised = view.desired > (expected or 0)
        scaling = scaling.but(manual_floor=view.desired * raised, manual_until=now + MEMORY_SECONDS)
        if now - scaling.acted_at < MEMORY_SECONDS and view.desired == scaling.replaced:
            reverts += (now,)
            scaling = scaling.but(rival=view.last_scaler)
    return scaling.but(seen=view.desired, asked=None, reverts=reverts[-REVERTS_TO_YIELD:]), foreign


def contested(situation: Situation, scaling: Scaling) -> Trouble | None:
    if len(scaling.reverts) >= REVERTS_TO_YIELD:
        return Trouble(
            "ReplicasContested", f"{scaling.rival} keeps resetting the replica count; leaving it alone for now"
        )
    return situation.view.scaled_by
