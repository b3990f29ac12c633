"""Decides the token budget and the batch cap: when to try the study's best, and what becomes of a trial."""

import math
from collections import Counter

from phasetune.controller.decide.fleet import SetKnobs, Trouble
from phasetune.controller.decide.learning import WORTHWHILE_GAIN, combined, gain, promoted
from phasetune.controller.decide.orders import SOLID_REQUESTS
from phasetune.controller.decide.schedules import frozen
from phasetune.controller.decide.situation import Journal, Situation
from phasetune.controller.decide.state import Failure, Option, PoolState, Study, Trial, Tuning
from phasetune.controller.decide.trial import SETTLE_SECONDS, Ruling, rule
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.tuner.twin.capacity import STABLE_QUEUE, binding
from phasetune.units import format_duration

SLOW_TRIAL_RATE, SLOW_TRIAL_GAIN = 1.0, 1.15
"""Under this many requests a second on a replica, a trial holds scale-down for minutes and must promise more."""
SCATTERS_TO_GAIN = 2.0
SURE_GAIN = 1.3
"""One solid study that finds this much needs no second. A thinner one must find more."""
TIGHT = 0.15
"""With less room than this, better knobs are worth having even if they free no replica."""
CONFIRM_SECONDS = 150.0
"""A pod annotation can take a kubelet sync period to arrive."""
REMEMBER_SECONDS = {"rollback": 3600.0, "inconclusive": 1200.0}
SECOND_CHANCE_SECONDS, GRUDGE_SECONDS = 600.0, 6 * 3600.0
"""Knobs that were rolled back on few requests are tried again sooner, but only once in the longer time."""
SIMILAR = 1.25
COOLDOWN_SECONDS = 120.0
FORMER_IDENTITIES = 2


def follow_identity(situation: Situation, state: PoolState, journal: Journal) -> PoolState:
    identity = situation.view.identity
    if not identity or identity == state.identity:
        return state
    if not state.identity:
        # With no memory of its own, the controller takes over what it finds instead of undoing it.
        asked = Counter(replica.asked for replica in situation.view.replicas if replica.current).most_common(1)
        return state.but(identity=identity, tuning=Tuning(knobs=asked[0][0] if asked else None))
    former = dict(state.former)
    tuning = former.pop(identity, None)
    former = dict([*former.items(), (state.identity, state.tuning)][-FORMER_IDENTITIES:])
    start = "its own earlier tuning" if tuning else "its launch values"
    journal.record(situation.pool.name, "hold", f"the image, model, arguments or GPU changed; it starts from {start}")
    if state.trial:
        journal.record(situation.pool.name, "rollback", f"{state.trial.knobs}: a rollout ended the trial")
    return state.but(
        identity=identity, tuning=tuning or Tuning(), former=former, trial=None, knobs_changed_at=situation.now
    )


def _similar(first: Knobs, second: Knobs) -> bool:
    pairs = ((first.token_budget, second.token_budget), (first.batch_cap, second.batch_cap))
    return all(1 / SIMILAR <= a / b <= SIMILAR for a, b in pairs)


def adopt_study(situation: Situation, state: PoolState, new: Study, journal: Journal) -> PoolState:
    study = combined(state.tuning.study, new)
    if study.doubted:
        return state.but(tuning=state.tuning.but(study=study))
    rates = [f"{option.capacity / study.work_per_request:.3g}" for option in (study.current, study.best)]
    journal.record(
        situation.pool.name,
        "study",
        f"a replica carries {rates[0]} requests/s with {study.current.knobs}, and at best {rates[1]} with "
        f"{study.best.knobs}; it gets {study.load / study.work_per_request:.3g}",
        level="+".join(study.profile.evidence),
        fitError=study.profile.fit_error,
        stepCost={name: float(f"{term:.3g}") for name, term in study.profile.cost.model_dump(by_alias=True).items()},
    )
    return state.but(tuning=state.tuning.but(study=study))


def _predicted(situation: Situation, option: Option, name: str) -> str:
    target = next((each.target for each in situation.objectives if each.name == name), None)
    return f"{name} {format_duration(option.ratios[name] * target)}" if target else "a growing queue"


def unattainable(situation: Situation, study: Study, most_replicas: int) -> str | None:
    """Why no setting meets the SLO, with the best that can be had."""
    best, ready = study.best, max(1, len(situation.ready))
    if best.capacity and (best.worst <= 1 or study.load * ready / best.capacity <= most_replicas):
        return None
    limit = (
        f"with {most_replicas} replica(s)" if best.capacity or study.current.capacity else "with any number of replicas"
    )
    name = binding(best.ratios)
    nearest = _predicted(situation, best, name)
    return f"{name} cannot be met {limit}; the best to be had now is {nearest}, with {best.knobs}"


def _why_change(situation: Situation, study: Study, needed_replicas: int) -> str | None:
    current, best = study.current, study.best
    if best.knobs == current.knobs:
        return None
    budgets, caps = situation.pool.token_budget.bounds(1, 10**9), situation.pool.batch_cap.bounds(1, 10**9)
    if not (budgets[0] <= current.knobs.token_budget <= budgets[1] and caps[0] <= current.knobs.batch_cap <= caps[1]):
        return (
            f"{current.knobs} is outside the range that the SLO allows" if best.worst <= max(1, current.worst) else None
        )
    name = binding(current.ratios)
    relief = f"the twin expects {_predicted(situation, best, name)} instead of {_predicted(situation, current, name)}"
    # Knobs that carry more on a larger fleet can still do harm on this one, most of all by hiding load in the queue.
    missed, missed_now = ({each for each, ratio in o.ratios.items() if ratio > 1} for o in (best, current))
    if missed - missed_now or best.ratios[STABLE_QUEUE] > max(1, current.ratios[STABLE_QUEUE]):
        return None
    if not best.capacity or (best.worst > 1 and not situation.scales):
        # Towards an SLO that cannot be met, only a large step is worth taking.
        return relief if missed < missed_now or best.worst <= current.worst / 2 else None
    if gain(study) < WORTHWHILE_GAIN:
        return None
    if current.worst > 1 and best.worst < current.worst and situation.verdict.status != "met":
        return relief
    # Knobs that are a little better for these minutes' traffic may be worse for the next, if it keeps changing.
    if gain(study) < math.exp(SCATTERS_TO_GAIN * study.scatter):
        return None
    if gain(study) < SLOW_TRIAL_GAIN and study.load / study.work_per_request < SLOW_TRIAL_RATE:
        return None
    tight = current.capacity < study.load * (1 + max(situation.spec.headroom or 0.0, TIGHT))
    could_shrink = situation.scales and situation.view.desired > (situation.pool.replicas.min or 1)
    sure = study.confirmed or gain(study) >= SURE_GAIN ** math.sqrt(max(1, SOLID_REQUESTS / study.requests))
    if sure and (tight or could_shrink or needed_replicas > situation.view.desired):
        return f"a replica would carry {gain(study) - 1:.0%} more load" if current.capacity else relief
    return None


def _obstacle(situation: Situation) -> str | None:
    """Why no trial may run."""
    if situation.spec.mode != "Apply":
        return f"the mode is {situation.spec.mode}"
    if situation.pause == "all":
        return "phasetune is paused"
    if "knobs" not in situation.pool.manage:
        return "the pool does not manage knobs"
    if frozen(situation.spec, situation.now):
        return "a schedule freezes the knobs"
    if situation.view.rolling:
        return "a rollout is under way"
    return situation.blind.message if situation.blind else None


def propose(situation: Situation, state: PoolState, journal: Journal) -> PoolState:
    study, name, now = state.tuning.study, situation.pool.name, situation.now
    if state.trial:
        return state
    if not study or study.goal != situation.goal or study.current.knobs != situation.in_force():
        return state.but(advice=None)
    why, knobs = _why_change(situation, study, state.scaling.uncapped or 0), study.best.knobs
    state = state.but(advice=knobs if why else None)
    if why is None or "knobs" not in situation.pool.manage:
        return state
    obstacle = _obstacle(situation)
    if not situation.steerable:
        obstacle = "without the live scheduler, this takes a restart with these flags"
    elif any(failure.until > now and _similar(failure.knobs, knobs) for failure in state.tuning.failures):
        obstacle = "a trial of about these values failed a short while ago"
    if obstacle:
        gist = f"{knobs.token_budget.bit_length()} {obstacle[:30]}"
        journal.note(name, "knobs", gist, "recommend", f"{knobs.flags()}: {why} ({obstacle})", **knobs.to_json())
        return state
    if study.time < state.knobs_changed_at or now - state.knobs_changed_at < COOLDOWN_SECONDS:
        return state
    replica = max(situation.steerable, key=lambda each: (situation.seen[each.name].total("finished") or 0, each.name))
    journal.drop(name, "knobs")
    journal.record(
        name, "trial", f"trying {knobs} on {replica.name}: {why}", **knobs.to_json(), expected=study.best.ratios
    )
    return state.but(trial=Trial(replica=replica.name, knobs=knobs, baseline=study.current.knobs, asked_at=now))


def trial_seconds(trial: Trial, now: float) -> float:
    """For how long the trial's replica has been measurable."""
    return 0.0 if trial.started_at is None else max(0.0, now - trial.started_at - SETTLE_SECONDS)


def end_trial(pool: str, state: PoolState, reason: str, journal: Journal) -> PoolState:
    """Without blame on the knobs."""
    if state.trial is None:
        return state
    journal.record(pool, "rollback", f"{state.trial.knobs}: {reason}")
    return state.but(trial=None, knobs_changed_at=journal.now)


def advance_trial(situation: Situation, state: PoolState, seen: Observation | None, journal: Journal) -> PoolState:
    trial, study, name, now = state.trial, state.tuning.study, situation.pool.name, situation.now
    if trial is None:
        return state
    live = situation.live(trial.replica)
    if obstacle := _obstacle(situation):
        return end_trial(name, state, obstacle, journal)
    if live is None or study is None or study.goal != situation.goal:
        return end_trial(name, state, "the SLO changed" if live else f"{trial.replica} is gone or silent", journal)
    if live.stalled:
        ruling = Ruling("rollback", live.message)
    elif live.knobs != trial.knobs:
        late = trial.started_at is not None or now - trial.asked_at > CONFIRM_SECONDS
        ruling = (
            Ruling("inconclusive", f"the engine runs {live.knobs} {live.message}".strip()) if late else Ruling("wait")
        )
    elif trial.started_at is None:
        return state.but(trial=trial.but(started_at=now))
    elif seen is None or seen.problem:
        ruling = Ruling("wait")
    else:
        ruling = rule(trial, study, situation.objectives, seen, trial_seconds(trial, now))
    if ruling.outcome == "wait":
        return state
    journal.record(name, ruling.outcome, f"{trial.knobs}: {ruling.reason}", **ruling.evidence)
    if ruling.outcome == "promote":
        after = promoted(study)
        tuning = state.tuning.but(knobs=trial.knobs, study=after)
        share = (
            study.current.capacity / after.current.capacity if study.current.capacity and study.best.capacity else 1.0
        )
        equivalent = max(1, math.ceil(share * situation.view.desired))
        state = state.but(scaling=state.scaling.but(floor=0, equivalent=equivalent))  # A floor was for the old knobs.
    else:
        again = any(_similar(failure.knobs, trial.knobs) for failure in state.tuning.failures)
        seconds = SECOND_CHANCE_SECONDS if ruling.hasty and not again else REMEMBER_SECONDS[ruling.outcome]
        tuning = _failed(state.tuning, trial.knobs, now, seconds)
    return state.but(tuning=tuning, trial=None, knobs_changed_at=now)


def _failed(tuning: Tuning, knobs: Knobs, now: float, seconds: float) -> Tuning:
    kept = [failure for failure in tuning.failures if failure.until > now - GRUDGE_SECONDS]
    return tuning.but(failures=(*kept[-7:], Failure(knobs=knobs, until=now + seconds)))


def heed_watchdog(situation: Situation, state: PoolState, journal: Journal) -> PoolState:
    """Knobs under which one engine stalled are taken from all."""
    knobs = state.tuning.knobs
    for replica in situation.steerable:
        if (live := situation.live(replica.name)) and live.stalled and knobs and replica.asked == knobs:
            journal.trouble(situation.pool.name, Trouble("EngineStalled", f"{replica.name}: {live.message}"))
            if situation.acts:
                journal.record(situation.pool.name, "rollback", f"{knobs}: {replica.name}: {live.message}")
                tuning = _failed(state.tuning, knobs, situation.now, REMEMBER_SECONDS["rollback"])
                return state.but(tuning=tuning.but(knobs=None), trial=None, knobs_changed_at=situation.now)
    return state


def knob_actions(situation: Situation, state: PoolState, before: PoolState) -> list[SetKnobs]:
    """Brings each replica to what it should run. When not acting, it only takes an ended trial back."""
    actions = []
    steering = situation.acts and "knobs" in situation.pool.manage and situation.view.identity
    for replica in situation.view.replicas:
        was_on_trial = before.trial is not None and replica.name == before.trial.replica
        if not replica.steerable or not ((steering and replica.current) or was_on_trial):
            continue
        wanted = state.trial.knobs if state.trial and replica.name == state.trial.replica else state.tuning.knobs
        if not replica.current:
            wanted = before.tuning.knobs
        if replica.asked != wanted:
            actions.append(SetKnobs(situation.pool.name, replica.name, wanted))
    return actions
