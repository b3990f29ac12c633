"""The guards in the decision code, each with an edit that breaks it and what the simulation must then report."""

import contextlib
import inspect
import textwrap
from typing import NamedTuple

from phasetune.controller.decide import knobs, replicas, sharing, tick
from phasetune.controller.decide.situation import Situation
from phasetune.controller.loop import Loop
from phasetune.lab.chaos.simulation import weather


class Guard(NamedTuple):
    function: object
    text: str
    broken: str
    caught_as: str


ACTS = Situation.acts.fget
GUARDS = {
    "replicas.min": Guard(replicas.limited, "(low, ", "(0, ", "outside min and max"),
    "replicas.max": Guard(replicas.limited, "wanted.replicas > high", "False", "outside min and max"),
    "gpus.max": Guard(sharing.within_gpus, "if spec.gpus.max:", "if False:", "over gpus.max"),
    "one trial": Guard(knobs.propose, "if state.trial:", "if False:", "two trials"),
    "pause": Guard(ACTS, ' and self.pause != "all"', "", "while paused"),
    "mode": Guard(ACTS, 'self.spec.mode == "Apply" and ', "", "outside Apply"),
    "pause scale-down": Guard(tick._may_move, " and not paused", "", "while that was paused"),
    "an HPA": Guard(replicas.contested, "return situation.view.scaled_by", "return None", "fought an HPA"),
    "scale-down, blind": Guard(replicas._unsafe, "situation.blind is not None", "False", "down on missing data"),
    "scale-down, trial": Guard(replicas._unsafe, "state.trial is not None", "False", "down during a trial"),
    "scale-down, rollout": Guard(replicas._unsafe, "view.rolling", "False", "down during a rollout"),
    "scale-down, drain": Guard(replicas._unsafe, "situation.keeps_replicas is not None", "False", "would be cut"),
    "trial, pause": Guard(knobs._obstacle, 'situation.pause == "all"', "False", "a trial while paused"),
    "trial, freeze": Guard(knobs._obstacle, "frozen(situation.spec, situation.now)", "False", "during a freeze"),
    "trial, rollout": Guard(knobs._obstacle, "situation.view.rolling", "False", "a trial during a rollout"),
    "trial, blind": Guard(knobs._obstacle, "if situation.blind else", "if False else", "a trial on missing data"),
    "taking a trial back": Guard(knobs.knob_actions, " or was_on_trial", "", "not taken back"),
    "saving first": Guard(
        Loop._carry_out,
        "await self.target.save(report)",
        "if not report.outcome.actions or not self.target.has({'API away'}): await self.target.save(report)\n"
        "    else: await self.target.act(report.outcome.actions[0]); await self.target.save(report)",
        "without having saved",
    ),
    "scaling up": Guard(replicas.wish, "held=", "replicas=min(wanted.replicas, desired), held=", "did not get back"),
}


@contextlib.contextmanager
def breaking(guard):
    source, made, whole = textwrap.dedent(inspect.getsource(guard.function)), {}, guard.function.__code__
    assert source.count(guard.text) == 1, f"{guard.function.__name__} no longer has `{guard.text}`"
    exec(source.replace(guard.text, guard.broken).removeprefix("@property\n"), guard.function.__globals__, made)
    guard.function.__code__ = made[guard.function.__name__].__code__
    try:
        yield
    finally:
        guard.function.__code__ = whole


def first_catch(guard, seeds):
    """The first seed on which the simulation notices that this guard is broken, or None."""
    with breaking(guard):
        for seed in seeds:
            try:
                weather(seed)
            except AssertionError as error:
                if guard.caught_as in str(error):
                    return seed
    return None
