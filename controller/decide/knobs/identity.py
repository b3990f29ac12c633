"""What was learnt belongs to one image, model and GPU, and is put aside when a pool changes them."""

from collections import Counter

from phasetune.controller.decide.situation import Journal, Situation
from phasetune.controller.decide.state import Capacity, PoolState, Tuning

FORMER_IDENTITIES = 2


def follow_identity(situation: Situation, state: PoolState, journal: Journal) -> PoolState:
    identity = situation.view.identity
    if not identity or identity == state.identity:
        return state
    if not state.identity:
        # With no memory of its own, the controller takes over what it finds instead of undoing it.
        # Knobs that only a part of the replicas have may be those of a trial that was never judged.
        asked = [replica.asked for replica in situation.view.replicas if replica.current]
        shared = next((knobs for knobs, count in Counter(asked).items() if 2 * count > len(asked)), None)
        return state.but(identity=identity, tuning=Tuning(knobs=shared))
    former = dict(state.former)
    tuning = former.pop(identity, None)
    former = dict([*former.items(), (state.identity, state.tuning)][-FORMER_IDENTITIES:])
    start = "its own earlier tuning" if tuning else "its launch values"
    journal.record(situation.pool.name, "hold", f"the image, model, arguments or GPU changed; it starts from {start}")
    if state.trial:
        journal.record(situation.pool.name, "rollback", f"{state.trial.knobs}: a rollout ended the trial")
    state = state.but(scaling=state.scaling.but(capacity=Capacity()))
    return state.but(
        identity=identity, tuning=tuning or Tuning(), former=former, trial=None, knobs_changed_at=situation.now
    )
