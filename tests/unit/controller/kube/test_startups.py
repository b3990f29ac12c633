from phasetune.controller.kube.startups import Startups
from phasetune.controller.status import timestamp


def pod(uid, ready, changed):
    conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp(changed)}]
    status = {"podIP": "x", "startTime": timestamp(0), "conditions": conditions}
    return {"metadata": {"uid": uid, "creationTimestamp": timestamp(0)}, "status": status}


def test_a_start_up_that_was_seen_outlasts_flaps_and_the_operator():
    startups = Startups()
    looks = [pod("a", False, 0), pod("a", True, 90), pod("a", False, 700), pod("a", True, 710)]
    assert [startups.look([each]) for each in looks] == [180, 90, 90, 90]
    assert Startups(startups.seen).look([pod("a", True, 710)]) == 90


def test_of_pods_that_were_not_seen_starting_the_quickest_counts_and_none_that_is_implausible():
    assert Startups().look([pod("a", True, 900), pod("b", True, 100), pod("c", True, 800)]) == 100
    assert Startups().look([pod("a", True, 86400)]) == 180
