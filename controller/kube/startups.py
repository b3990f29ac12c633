"""How long a pool's pods take to start.

A pod records only when its readiness last changed. That is the end of its start-up only if it was seen starting.
"""

from collections.abc import Sequence
from statistics import median

from phasetune.controller.kube import pods
from phasetune.controller.kube.api import Object

DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS = 180.0, 15.0, 1200.0
KEPT = 5


class Startups:
    def __init__(self, saved: object = ()) -> None:
        self.seen = [each for each in saved if isinstance(each, int | float)] if isinstance(saved, list) else []
        """The latest start-ups that were seen to end."""
        self._served: set[str] | None = None

    def look(self, found: Sequence[Object]) -> float:
        """Notes which of these pods have come up since the last look, and gives the usual start-up."""
        took = {pod["metadata"]["uid"]: seconds for pod in found if (seconds := pods.seconds_to_ready(pod)) is not None}
        if self._served is not None:
            self.seen = [*self.seen, *(seconds for uid, seconds in took.items() if uid not in self._served)][-KEPT:]
        before = self._served or set()
        self._served = {uid for pod in found if (uid := pod["metadata"]["uid"]) in before or not pods.never_ready(pod)}
        # A flap can only make a start-up look longer, so of those that were not seen the shortest is the best guess.
        guess = min((seconds for seconds in took.values() if seconds <= MOST_SECONDS), default=DEFAULT_SECONDS)
        return min(max(median(self.seen) if self.seen else guess, LEAST_SECONDS), MOST_SECONDS)
