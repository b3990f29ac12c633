"""Judges new knobs on one replica.

Windows differ by chance, so the replica is not compared with its own past or with its peers. It is compared with
the twin's replay of the very requests that it served, under the old knobs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from phasetune.analysis.pairs import Service
from phasetune.analysis.verdict import Check, judge, mean_wait
from phasetune.controller.decide.knobs.due import SAMPLE_REQUESTS
from phasetune.controller.decide.knobs.learning import WORTHWHILE_GAIN
from phasetune.controller.decide.knobs.study import AIM
from phasetune.controller.decide.state import Study, Trial
from phasetune.errors import InputError
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.slo import Objective
from phasetune.tuner.cost.calibrate import calibrate
from phasetune.tuner.cost.evidence import Run, observed_workload
from phasetune.tuner.profile import Profile
from phasetune.tuner.twin.capacity import Ladder, tightened
from phasetune.tuner.twin.simulate import one_pool, simulate
from phasetune.tuner.twin.workload import Workload
from phasetune.units import format_duration

SETTLE_SECONDS = 10.0
MIN_SECONDS, MAX_SECONDS = 30.0, 900.0
# In multiples of 1 / (1 - quantile) samples.
SAMPLES_TO_JUDGE, SAMPLES_AT_TIMEOUT, SAMPLES_FOR_HARM = 10, 3, 1.5
BETTER, WORSE, HARM = 0.9, 1.2, 1.6
AS_PREDICTED = 1.25
HARMFUL_WAIT_SECONDS = 3.0
FEW_REQUESTS = 60
MOST_GAIN = 100.0


@dataclass(frozen=True)
class Ruling:
    outcome: Literal["wait", "promote", "rollback", "inconclusive"]
    reason: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    hasty: bool = False
    """It rests on so few requests that one very long one, still running and so not in the replay, may explain it."""


def trial_seconds(trial: Trial, now: float) -> float:
    """For how long the trial's replica has been measurable."""
    return 0.0 if trial.started_at is None else max(0.0, now - trial.started_at - SETTLE_SECONDS)


def enough(check: Check, multiple: float) -> bool:
    return check.count >= multiple / (1 - check.objective.quantile) - 1e-6


def rule(
    trial: Trial,
    study: Study,
    objectives: Sequence[Objective],
    seen: Observation,
    seconds: float,
    required: bool = False,
) -> Ruling:
    """`seen` covers the `seconds` for which the replica has run, settled, on the new knobs.

    Knobs that the SLO's ranges make `required` need bring no gain.
    """
    out_of_time = seconds >= MAX_SECONDS
    undecided = Ruling("inconclusive", "too few requests came to judge by") if out_of_time else Ruling("wait")
    workload, _ = observed_workload(seen)
    if workload is None:
        return undecided
    try:
        old, new = (simulate(study.profile, workload, one_pool(knobs)) for knobs in (trial.baseline, trial.knobs))
    except InputError as error:
        return Ruling("inconclusive", f"the twin cannot replay these requests: {error}")
    # A phase that the engine does not report, or that these requests do not have, cannot be judged.
    checks = [check for check in judge(objectives, Service({"both": [seen]})).checks if check.ratio]
    before = {c: old.quantile(c.objective.series, c.objective.quantile) / c.objective.target for c in checks}
    promised = {c: new.quantile(c.objective.series, c.objective.quantile) / c.objective.target for c in checks}
    evidence = {
        c.objective.name: {
            "measured": round(c.ratio * c.objective.target, 5),
            "predicted": round(promised[c] * c.objective.target, 5),
            "withOldKnobs": round(before[c] * c.objective.target, 5),
            "samples": c.count,
        }
        for c in checks
    }

    def compared(check: Check) -> str:
        return f"{check}; the old knobs would have given {format_duration(before[check] * check.objective.target)}"

    wait, hasty = mean_wait(seen), len(workload) < FEW_REQUESTS
    allowed = min((each.target for each in objectives if each.phase in ("ttft", "queue")), default=0.0)
    if wait > max(HARMFUL_WAIT_SECONDS, allowed) + HARM * max(old.mean_wait, new.mean_wait):
        return Ruling("rollback", f"requests pile up, and wait {format_duration(wait)}", evidence, hasty)
    for check in checks:
        # Trading slack in one objective for another that is missed worse is the point of a trial, not harm.
        harmed = check.ratio > max(WORSE, HARM * before[check], min(max(before.values()), HARM * promised[check]))
        if harmed and check.status == "broken" and enough(check, SAMPLES_FOR_HARM):
            return Ruling("rollback", compared(check), evidence, hasty)
    needed = SAMPLES_AT_TIMEOUT if out_of_time else SAMPLES_TO_JUDGE
    # Prompts of a rare length would take hours to judge by. They can end a trial by harm, and the twin speaks for them.
    most = max((check.count for check in checks if check.objective.ranged), default=0)
    checks = [c for c in checks if not c.objective.ranged or c.count == most or enough(c, SAMPLES_AT_TIMEOUT)]
    if not checks or seconds < MIN_SECONDS or not all(enough(c, needed) for c in checks if c.count >= most):
        return undecided

    worst, worst_before = max(checks, key=lambda check: check.ratio), max(checks, key=before.__getitem__)
    as_promised = all(check.ratio <= max(AS_PREDICTED * promised[check], 0.8) for check in checks)
    if worst.ratio > max(1, WORSE * before[worst_before]):
        return Ruling("rollback", compared(worst), evidence)
    if worst.ratio > max(1, before[worst_before]):
        return Ruling("inconclusive", f"no clear gain: {compared(worst)}", evidence)
    for check in sorted(checks, key=before.__getitem__, reverse=True):
        if before[check] > 1 and max(check.ratio, promised[check]) <= BETTER * before[check]:
            return Ruling("promote", compared(check), evidence)
    if not as_promised:
        return Ruling("inconclusive", f"it runs worse than the twin predicted: {compared(worst)}", evidence)
    if required:
        return Ruling("promote", f"it is within the SLO's range and runs as predicted: {worst}", evidence)
    gain = _confirmed_gain(trial, study, objectives, seen, workload)
    if gain >= WORTHWHILE_GAIN:
        return Ruling("promote", f"refitted to this trial, a replica carries {gain - 1:.0%} more; {worst}", evidence)
    return Ruling("inconclusive", f"no clear gain: refitted to this trial, a replica carries {gain - 1:+.0%}", evidence)


def _confirmed_gain(
    trial: Trial, study: Study, objectives: Sequence[Objective], seen: Observation, workload: Workload
) -> float:
    """Room for more load does not show in latency at the load of now. So the twin is asked again, but on requests
    that it did not choose the knobs for, and with the step times that the new knobs really had.
    """
    try:
        refitted = calibrate([Run(seen, trial.knobs, windowed=True)], study.profile.engine, False, study.profile.cost)
    except InputError:
        return 0.0
    sample, aims = workload.share(1, SAMPLE_REQUESTS, mix_gaps=True), tightened(objectives, AIM)
    near = study.current.capacity / study.work_per_request

    def capacity(profile: Profile, knobs: Knobs) -> float:
        return Ladder(profile, sample, aims).capacity(one_pool(knobs), near=near)

    new = capacity(refitted, trial.knobs)
    old = max(capacity(profile, trial.baseline) for profile in (study.profile, refitted))
    return new / old if old else MOST_GAIN * bool(new)
