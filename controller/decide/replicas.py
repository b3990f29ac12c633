"""Decides a pool's replica count: estimate the need, then stabilise it, then limit it. Each step gives its reason."""

import math
from dataclasses import dataclass, replace

from phasetune.analysis.verdict import Verdict, missed_share
from phasetune.controller.decide import floors
from phasetune.controller.decide.demand import HISTORY_SECONDS, measure, work
from phasetune.controller.decide.fleet import Trouble
from phasetune.controller.decide.need import ROOM_TO_SHRINK, backlog, lowest_step, provision, saturated_rate, waiting
from phasetune.controller.decide.schedules import scheduled_minimum
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import PoolState, Scaling, Study

SAMPLE_GAP_SECONDS = 14.0
HOLD_SECONDS = 300.0
"""Capacity that was just asked for or found is kept this long: about what a drain and the next start would cost."""
LASTING_BREACH_SECONDS = 40.0
MOST_GROWTH = 3
CALM_RATIO, CALM_SECONDS = 0.5, 600.0
DEFAULT_MAX_REPLICAS = 16
"""Where the SLO limits neither replicas nor GPUs."""
MANUAL_FLOOR_SECONDS = 3600.0
REVERT_MEMORY_SECONDS = 3600.0
REVERTS_TO_YIELD = 2


@dataclass(frozen=True)
class Wish:
    replicas: int
    reason: str
    need: float = 0.0
    """Unrounded, for sharing out scarce GPUs."""
    for_breach: bool = False
    held: bool = False
    """The pool must not shrink just now."""


def replica_bounds(situation: Situation) -> tuple[int, int]:
    most_gpus = situation.spec.gpus.max
    default = (
        most_gpus // situation.view.gpus_per_replica if most_gpus else max(DEFAULT_MAX_REPLICAS, situation.view.desired)
    )
    return situation.pool.replicas.bounds(1, max(1, default))


def observe(situation: Situation, scaling: Scaling, window: Verdict | None) -> Scaling:
    now, verdict = situation.now, situation.verdict
    history = [sample for sample in scaling.demand if now - HISTORY_SECONDS < sample.time <= now]
    sample = measure(list(situation.seen.values()), now, history)
    if sample and (not history or now - history[-1].time >= SAMPLE_GAP_SECONDS):
        # Replicas that cannot be seen are taken to carry as much as the others.
        sample = sample._replace(rate=round(sample.rate * len(situation.ready) / len(situation.seen), 3))
        if not sample.prompt_tokens and history:
            sample = history[-1]._replace(time=sample.time, rate=sample.rate)
        if history:
            scaling = scaling.but(missed=floors.missed(situation, scaling.missed, now - history[-1].time))
        history.append(sample)
    # Under light traffic a minute has too few samples, and the whole window speaks, unless it predates a change.
    if verdict.status == "unknown" and window and now - scaling.changed_at > situation.spec.window + RECENT_SECONDS:
        verdict = window
    broken = verdict.status == "broken"
    idle = sample is not None and not sample.rate
    calm = not situation.blind and not broken and (idle or all(0 < c.ratio < CALM_RATIO for c in verdict.checks))
    return _follow_others(situation, scaling).but(
        demand=tuple(history),
        ready=len(situation.ready),
        grew_at=now if len(situation.ready) > scaling.ready and scaling.seen is not None else scaling.grew_at,
        breached_since=(scaling.breached_since or now) if broken else None,
        calm_since=(scaling.calm_since or now) if calm else None,
    )


def _follow_others(situation: Situation, scaling: Scaling) -> Scaling:
    """Notices when someone else has set the count: a person's scale-up is kept, and repeated resets are yielded to."""
    desired, now = situation.view.desired, situation.now
    reverts = tuple(time for time in scaling.reverts if now - time < REVERT_MEMORY_SECONDS)
    expected = scaling.seen if scaling.asked is None else scaling.asked
    foreign = (
        expected is not None and desired != expected and situation.view.last_scaler and not situation.view.scaled_by
    )
    if foreign and situation.acts and expected is not None:
        raised = desired > expected
        scaling = scaling.but(manual_floor=desired * raised, manual_until=now + MANUAL_FLOOR_SECONDS, changed_at=now)
        if now - scaling.acted_at < REVERT_MEMORY_SECONDS and desired == scaling.replaced:
            reverts += (now,)
            scaling = scaling.but(rival=situation.view.last_scaler)
    return scaling.but(seen=desired, asked=None, reverts=reverts[-REVERTS_TO_YIELD:])


def contested(situation: Situation, scaling: Scaling) -> Trouble | None:
    if len(scaling.reverts) >= REVERTS_TO_YIELD:
        return Trouble(
            "ReplicasContested", f"{scaling.rival} keeps resetting the replica count; leaving it alone for now"
        )
    return situation.view.scaled_by


def wish(situation: Situation, state: PoolState) -> Wish:
    study, scaling, desired = state.tuning.study, state.scaling, situation.view.desired
    usable = study is not None and study.fits and study.goal == situation.goal and bool(scaling.demand)
    wanted = _modelled(situation, state, study) if study and usable else _measured(situation, scaling)
    if (cure := _cure(situation, state)) and cure.replicas > wanted.replicas:
        wanted = cure
    reason = _keeps(situation, state)
    if reason and wanted.replicas < desired:
        wanted = Wish(desired, f"not down to {wanted.replicas}: {reason}", wanted.need)
    return replace(wanted, held=_unsafe(situation, state) is not None)


def with_advised_knobs(situation: Situation, state: PoolState) -> int | None:
    study = state.tuning.study
    if not (state.advice and study and study.fits and study.best.capacity and state.scaling.demand):
        return None
    need = provision(situation, state.scaling, study).ample / study.best.capacity
    return limited(situation, state, Wish(math.ceil(need) + situation.pool.spare_replicas, "")).replicas


def _modelled(situation: Situation, state: PoolState, study: Study) -> Wish:
    view, demand = situation.view, state.scaling.demand
    # Better knobs come sooner than new pods do, so while they are on trial they hold back a scale-up.
    hoped = max(study.current.capacity, study.best.capacity if state.trial else 0.0)
    if not hoped:
        return Wish(view.desired, "more replicas would not help: these knobs miss the SLO at any load", view.desired)
    loads, each = provision(situation, state.scaling, study), work(study.profile, demand[-1])
    if not state.trial and (served := saturated_rate(situation)):
        hoped = min(hoped, served * each)
    queued, extra = view.router_waiting + waiting(situation), backlog(situation, loads, each)
    # Replicas that do not serve are made up for, but only a few: if all new pods fail, more of them will not help.
    spare = situation.pool.spare_replicas + min(len(situation.hung) + view.stuck, 2)
    if strained := floors.strained(situation, state):  # Measurements decide what the margins leave open.
        loads = loads._replace(least=ROOM_TO_SHRINK * loads.ample, ample=ROOM_TO_SHRINK * loads.ample)
    need = (loads.ample + extra) / hoped + spare
    reason = (
        f"{loads.expected / each:.3g} requests/s expected and {loads.ample / each:.3g} provided for, "
        f"{queued:.0f} waiting, and a replica carries {hoped / each:.3g}"
    )
    if (loads.least + extra) / hoped + spare > view.desired:
        # One wrong estimate must not multiply the pool before a single new replica has been measured.
        most = max(view.desired, MOST_GROWTH * len(situation.ready), len(situation.ready) + 4)
        return Wish(min(math.ceil(need), most), reason, need, for_breach=strained)
    if not study.current.capacity:
        return Wish(view.desired, reason, need)
    room = floors.WARY_ROOM if situation.now < state.scaling.wary_until else 1.0
    enough = (room * loads.safe + extra) / study.current.capacity + spare
    return Wish(_shrunk(situation, state.scaling, enough), reason, need)


def _shrunk(situation: Situation, scaling: Scaling, enough: float) -> int:
    desired = situation.view.desired
    holding = situation.now - max(scaling.demand[0].time, scaling.raised_at) < HOLD_SECONDS
    kept = (scaling.equivalent or desired) if holding else 0
    return min(desired, max(math.ceil(enough), lowest_step(desired, enough), kept))


def _measured(situation: Situation, scaling: Scaling) -> Wish:
    """Without a twin that fits, one replica at a time goes while every objective has much room."""
    desired, spare = situation.view.desired, situation.pool.spare_replicas
    calm_for = situation.now - max(scaling.calm_since or situation.now, scaling.changed_at)
    if calm_for >= CALM_SECONDS and desired > 1 + spare:
        return Wish(desired - 1, f"every objective has been under half its target for {calm_for:.0f} s", desired - 1)
    return Wish(desired, "no twin that fits yet, so only measurements move the count", desired)


def _cure(situation: Situation, state: PoolState) -> Wish | None:
    """More replicas for a lasting breach that they can cure, whatever the twin says."""
    scaling, view, study = state.scaling, situation.view, state.tuning.study
    if scaling.breached_since is None or situation.now - scaling.breached_since < LASTING_BREACH_SECONDS:
        return None
    # Pods that were asked for get the time to start and to show, but one that never starts holds nothing up.
    waited = situation.now - scaling.changed_at
    if waited < (
        2 * view.startup_seconds if len(situation.ready) < view.desired else view.startup_seconds + RECENT_SECONDS
    ):
        return None
    if situation.now - state.knobs_changed_at < RECENT_SECONDS + LASTING_BREACH_SECONDS / 2:
        return None
    queued = sum(min(waits[-3:]) for each in situation.seen.values() if (waits := each.gauge("waiting")))
    refusing = bool(situation.service.front.total("refused"))
    # Under a small budget a few requests always wait, so a queue counts only if it is what breaks the SLO.
    late = any(check.status == "broken" and check.objective.phase != "itl" for check in situation.verdict.checks)
    crowded = (
        (queued >= len(situation.seen) and (late or bool(situation.verdict.faults))) or refusing or bool(situation.hung)
    )
    only_missed = bool(missed_share(situation.service)) and not any(
        check.estimate and check.estimate.value > check.objective.target for check in situation.verdict.checks
    )
    # A replica that was lost explains a mild breach, until a minute has been measured with its successor.
    mending = len(situation.ready) + view.stuck < view.desired or situation.now - scaling.grew_at < 1.5 * RECENT_SECONDS
    if not crowded and (state.trial or only_missed or mending or not study or not study.current.capacity):
        return None
    more = max(1, math.ceil(view.desired * (0.25 if crowded else 0.08)))
    return Wish(
        view.desired + more, f"the breach has lasted: {situation.verdict}", view.desired + more, for_breach=True
    )


def _unsafe(situation: Situation, state: PoolState) -> str | None:
    """Why the count may not go down now, not even for the sake of another pool."""
    view = situation.view
    reasons = [
        (situation.pause is not None, "scale-down is paused"),
        (situation.blind is not None, situation.blind.message if situation.blind else ""),
        (state.trial is not None, "a trial is running"),
        (view.rolling, "a rollout is under way"),
        (situation.keeps_replicas is not None, situation.keeps_replicas.message if situation.keeps_replicas else ""),
    ]
    return next((reason for applies, reason in reasons if applies), None)


def _keeps(situation: Situation, state: PoolState) -> str | None:
    if situation.verdict.status == "broken":
        return "the SLO is broken"
    if situation.now - max(state.scaling.changed_at, state.knobs_changed_at) < RECENT_SECONDS:
        return "the last change has yet to show"
    return _unsafe(situation, state)


def limited(situation: Situation, state: PoolState, wanted: Wish) -> Wish:
    low, high = replica_bounds(situation)
    scaling, now, name = state.scaling, situation.now, situation.pool.name
    minimums = [
        (floors.breach_floor(situation, state), "a recent breach or near miss needed this many"),
        (scaling.manual_floor * (now < scaling.manual_until), "a manual scale-up holds for an hour"),
        (scheduled_minimum(situation.spec, name, now, situation.view.startup_seconds), "a schedule raises the minimum"),
        (low, "the pool's minimum"),
    ]
    floor, reason = max(minimums)
    if wanted.replicas < floor:
        wanted = replace(wanted, replicas=floor, reason=reason)
    if wanted.replicas > high:
        wanted = replace(wanted, replicas=high, reason=f"the pool's maximum; {wanted.reason}")
    return wanted
