"""One tick of the controller: (SLO, observations, saved state, time) in; new state, actions and reasons out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from phasetune.controller.decide import floors, knobs, replicas, sharing
from phasetune.controller.decide.assess import Assessment
from phasetune.controller.decide.fleet import Action, Fleet, SetKnobs, SetReplicas, Trouble
from phasetune.controller.decide.orders import StudyOrder, order_study
from phasetune.controller.decide.situation import Journal, Situation, pool_objectives
from phasetune.controller.decide.state import Decision, PoolState, State, Study
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.slo import Spec

KEPT_DECISIONS = 10


@dataclass(frozen=True)
class Inputs:
    fleet: Fleet
    recent: Mapping[str, Observation]
    """The last minute, by replica."""
    assessment: Assessment
    trials: Mapping[str, Observation] = field(default_factory=dict)
    """By pool: its trial's replica since the trial began."""
    studies: Mapping[str, tuple[StudyOrder, Study | str]] = field(default_factory=dict)
    """By pool: a study that has just finished, or why it could not."""
    unscaled: frozenset[str] = frozenset()
    """Pools whose last replica change did not go through."""


@dataclass(frozen=True)
class Outcome:
    state: State
    actions: list[Action]
    decisions: list[Decision]
    troubles: list[Trouble]
    studies: list[StudyOrder]
    in_force: dict[str, Knobs | None]
    """By pool: the knobs that most replicas run, a trial aside."""
    final: bool = False


def _situations(spec: Spec, inputs: Inputs, now: float) -> dict[str, Situation]:
    handover = inputs.assessment.phases.get("handover", {}).get("p90", 0.0)
    longest = inputs.assessment.phases.get("e2e", {}).get("p99", 0.0)
    return {
        pool.name: Situation(
            spec,
            pool,
            view,
            pool_objectives(spec, pool.role, handover),
            inputs.recent,
            inputs.fleet.pause,
            now,
            longest,
        )
        for pool in spec.pools
        if (view := inputs.fleet.pools.get(pool.name))
    }


def decide(spec: Spec, inputs: Inputs, state: State, now: float) -> Outcome:
    journal = Journal(now, dict(state.said))
    journal.troubles += inputs.fleet.troubles
    _note_verdict(inputs.assessment, journal)
    seen = _situations(spec, inputs, now)
    pools: dict[str, PoolState] = {}
    actions: list[Action] = []
    orders = []
    for name, situation in seen.items():
        before = state.pools.get(name, PoolState())
        pools[name] = pool = _tune(situation, before, inputs, journal)
        actions += knobs.knob_actions(situation, pool, before)
        if spec.mode != "Observe" and (order := order_study(situation, pool)):
            orders.append(order)
            pools[name] = pool.but(study_asked_at=now)
    if spec.mode != "Observe":
        pools, scalings = _scale(spec, seen, pools, journal)
        actions += scalings
    # Studies are frequent, and what came of them shows in the decisions that follow.
    kept = [*state.decisions, *(each for each in journal.decisions if each.kind != "study")][-KEPT_DECISIONS:]
    said = {topic: gist for topic, gist in journal.said.items() if topic.partition("/")[0] in ("", *pools)}
    on_trial = {name: pool.trial.replica for name, pool in pools.items() if pool.trial}
    in_force = {name: each.in_force(on_trial.get(name)) or each.in_force() for name, each in seen.items()}
    state = state.but(pools=pools, decisions=tuple(kept), said=said)
    return Outcome(state, actions, journal.decisions, journal.troubles, orders, in_force)


def _note_verdict(assessment: Assessment, journal: Journal) -> None:
    verdict, finding = assessment.verdict, assessment.findings[0]
    measured = {check.objective.name: round(check.estimate.value, 5) for check in verdict.checks if check.estimate}
    reason = f"{verdict.status}: {verdict}"
    if verdict.status == "broken":
        reason = f"broken by {finding.cause}: {finding.evidence}"
    gist = f"{verdict.status} {finding.cause}"
    journal.note(
        "", "verdict", gist, "verdict", reason, measured=measured, levels=assessment.levels, cause=finding.cause
    )


def _tune(situation: Situation, state: PoolState, inputs: Inputs, journal: Journal) -> PoolState:
    name = situation.pool.name
    for trouble in (*situation.view.troubles, situation.blind, situation.keeps_replicas):
        if trouble:
            journal.trouble(name, trouble)
    if situation.blind:
        journal.note(
            name, "blind", situation.blind.reason, "hold", f"no trial or scale-down: {situation.blind.message}"
        )
    else:
        journal.drop(name, "blind")
    state = knobs.follow_identity(situation, state, journal)
    window = inputs.assessment.verdict if situation.pool.role == "both" else None
    scaling = state.scaling.but(asked=None) if name in inputs.unscaled else state.scaling
    state = state.but(scaling=replicas.observe(situation, scaling, window))
    if state.trial and state.scaling.changed_at == situation.now:
        state = knobs.end_trial(name, state, "someone changed the replica count", journal)
    if name in inputs.studies and not state.trial:
        order, result = inputs.studies[name]
        if isinstance(result, str):
            journal.note(name, "study", result[:30], "hold", f"no study: {result}")
        elif order.identity == state.identity and order.time >= state.knobs_changed_at:
            journal.drop(name, "study")
            state = knobs.adopt_study(situation, state, result, journal)
    state = knobs.advance_trial(situation, state, inputs.trials.get(name), journal)
    state = knobs.heed_watchdog(situation, state, journal)
    state = floors.heed_strain(situation, floors.heed_proof(situation, state))
    if situation.spec.mode == "Observe":
        return state
    _report_limits(situation, state, journal)
    return knobs.propose(situation, state, journal)


def _report_limits(situation: Situation, state: PoolState, journal: Journal) -> None:
    name, study = situation.pool.name, state.tuning.study
    if situation.seen and situation.in_force() is None:
        unknown = "the knobs in force are not known; add the live scheduler, or state the pool's launch values"
        journal.trouble(name, Trouble("KnobsUnknown", unknown))
        journal.note(name, "limits", "unknown", "hold", unknown)
    if study is None or study.goal != situation.goal:
        return
    most = replicas.replica_bounds(situation)[1] if situation.scales else situation.view.desired
    if not study.fits:
        misfit = f"the twin misses the measurements ({study.profile.fit_error}); only small, measured steps are taken"
        journal.trouble(name, Trouble("TwinDoesNotFit", misfit))
        journal.note(name, "limits", "misfit", "hold", misfit)
    elif situation.verdict.status != "met" and (why := knobs.unattainable(situation, study, most)):
        journal.trouble(name, Trouble("Unattainable", why))
        journal.note(name, "limits", why.partition(";")[0], "unattainable", why, predicted=study.best.ratios)
    else:
        journal.drop(name, "limits")


def _scale(
    spec: Spec, seen: dict[str, Situation], pools: dict[str, PoolState], journal: Journal
) -> tuple[dict[str, PoolState], list[SetReplicas]]:
    free = {name: replicas.wish(situation, pools[name]) for name, situation in seen.items()}
    wishes = {name: replicas.limited(seen[name], pools[name], each) for name, each in free.items()}
    wishes = sharing.within_gpus(spec, wishes, seen, journal)
    moving = {name for name, wish in wishes.items() if _may_move(seen[name], pools[name], wish.replicas)}
    after, actions = {}, []
    for name, wanted in sharing.within_free_gpus(wishes, seen, moving).items():
        situation, desired = seen[name], seen[name].view.desired
        advised = replicas.with_advised_knobs(situation, pools[name])
        scaling = pools[name].scaling.but(wanted=wanted.replicas, uncapped=free[name].replicas, advised=advised)
        if rival := replicas.contested(situation, scaling):
            journal.trouble(name, rival)
        evidence = {"from": desired, "to": wanted.replicas, "need": round(wanted.need, 2)}
        if wanted.replicas == desired or not desired:  # Whoever scaled a pool to zero meant it.
            journal.drop(name, "replicas")
        elif _may_move(situation, pools[name], wanted.replicas):
            journal.record(name, "scale", f"{desired} to {wanted.replicas} replicas: {wanted.reason}", **evidence)
            actions.append(SetReplicas(name, wanted.replicas, desired))
            state = pools[name].but(scaling=scaling)
            scaling = floors.carried_out(situation, state, wanted.replicas, free[name].for_breach)
        else:
            reason = f"{wanted.replicas} replicas instead of {desired}: {wanted.reason}"
            reason += f"; with the recommended knobs, {advised} would do" if advised else ""
            journal.note(name, "replicas", str(wanted.replicas), "recommend", reason, **evidence)
        after[name] = pools[name].but(scaling=scaling)
    # Scale-downs come first, so that the pools together never ask for more than the limit.
    return {name: after[name] for name in pools}, sorted(actions, key=lambda action: action.replicas - action.seen)


def _may_move(situation: Situation, state: PoolState, count: int) -> bool:
    paused = situation.pause is not None and count < situation.view.desired
    return situation.acts and situation.scales and not replicas.contested(situation, state.scaling) and not paused


def stand_down(state: State, in_force: dict[str, Knobs | None], now: float) -> Outcome:
    """Ends every trial, for a controller that is about to stop and could not watch it."""
    journal = Journal(now, dict(state.said))
    pools, actions = dict(state.pools), []
    for name, pool in state.pools.items():
        if pool.trial:
            pools[name] = knobs.end_trial(name, pool, "the controller is stopping", journal)
            actions.append(SetKnobs(name, pool.trial.replica, pool.tuning.knobs))
    decisions = (*state.decisions, *journal.decisions)[-KEPT_DECISIONS:]
    state = state.but(pools=pools, decisions=decisions)
    return Outcome(state, list(actions), journal.decisions, [], [], in_force, final=True)
