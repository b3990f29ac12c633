"""What a pod's object says about it."""

import re
from collections.abc import Sequence
from datetime import datetime
from statistics import median

from phasetune.controller.decide.fleet import Drain
from phasetune.controller.kube import names
from phasetune.controller.kube.podspec.launch import Launch, Object, placement
from phasetune.knobs import Knobs

DEFAULT_STARTUP_SECONDS, STARTUP_RANGE = 180.0, (15.0, 1200.0)
PENDING_SECONDS = 45.0
_TERM = re.compile(r"\s*(!?)([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*)|\s(in|notin)\s*\(([^)]*)\))?\s*(?:,|$)")


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def created(item: Object) -> float:
    return seconds(item["metadata"]["creationTimestamp"])


def annotation(item: Object, name: str) -> str:
    return str((item["metadata"].get("annotations") or {}).get(name, ""))


def injected(pod: Object) -> list[str]:
    return [level for level in annotation(pod, names.INJECTED).split(",") if level in names.LEVELS[1:]]


def _condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod.get("status", {}).get("conditions", ()) if each["type"] == kind), {})


def alive(pod: Object) -> bool:
    return not pod["metadata"].get("deletionTimestamp") and pod.get("status", {}).get("phase") not in (
        "Failed",
        "Succeeded",
    )


def ready(pod: Object) -> bool:
    return _condition(pod, "Ready").get("status") == "True" and bool(pod["status"].get("podIP"))


def never_ready(pod: Object) -> bool:
    """Its readiness has not changed since the kubelet first saw it."""
    changed, started = _condition(pod, "Ready").get("lastTransitionTime"), pod.get("status", {}).get("startTime")
    return not ready(pod) and (not changed or not started or seconds(changed) - seconds(started) <= 2)


def unready_seconds(pod: Object, now: float) -> float:
    changed = _condition(pod, "Ready").get("lastTransitionTime")
    return 0.0 if ready(pod) else now - (seconds(changed) if changed else created(pod))


def lacks_gpu(pod: Object, now: float) -> bool:
    scheduled = _condition(pod, "PodScheduled")
    short = scheduled.get("reason") == "Unschedulable" and re.search(
        r"Insufficient \S+/gpu", scheduled.get("message", "")
    )
    return bool(short) and now - created(pod) > PENDING_SECONDS


def startup_seconds(pods: Sequence[Object]) -> float:
    """Of the newest pods that came up at the first attempt."""
    times = [
        seconds(changed) - created(pod)
        for pod in sorted(pods, key=created)
        if ready(pod) and (changed := _condition(pod, "Ready").get("lastTransitionTime"))
        if not any(each.get("restartCount") for each in pod["status"].get("containerStatuses", ()))
    ]
    return min(max(median(times[-5:]), STARTUP_RANGE[0]), STARTUP_RANGE[1]) if times else DEFAULT_STARTUP_SECONDS


def default_knobs(pod: Object) -> Knobs:
    """vLLM's defaults depend on the GPU, which a pod names only in its placement, if at all."""
    where = placement(pod["spec"]).lower()
    if re.search(r"\b(a100|a10g?|l40?s?|t4|v100)\b", where):
        return Knobs(2048, 256)
    return Knobs(16384 if re.search(r"\b(g?b[23]00|mi3\d\dx)\b", where) else 8192, 1024)


def drain(pod: Object, launch: Launch) -> Drain:
    grace = float(pod["spec"].get("terminationGracePeriodSeconds", 30))
    hook = launch.container.get("lifecycle", {}).get("preStop")
    pause = grace if hook else 0.0  # A hook that does more than sleep is trusted to wait for the streams.
    if hook and "sleep" in hook:
        pause = float(hook["sleep"].get("seconds", 0))
    elif hook and (
        match := re.fullmatch(
            r"(?:\S*sh -c )?(?:\S*/)?sleep (\d+)s?", " ".join(hook.get("exec", {}).get("command", ()))
        )
    ):
        pause = float(match[1])
    return Drain(launch.container["name"], pause, float(launch.number("shutdown-timeout") or 0), grace)


def replica_managers(item: Object) -> list[tuple[str, str]]:
    """Who owns `spec.replicas`, and by which operation."""
    entries = item["metadata"].get("managedFields") or ()
    return [(e["manager"], e["operation"]) for e in entries if "f:replicas" in e.get("fieldsV1", {}).get("f:spec", {})]


def selects(selector: str, labels: dict[str, str]) -> bool:
    """`selector` is in the text form that the scale subresource gives."""
    for absent, key, operator, value, membership, values in _TERM.findall(selector):
        if operator or membership:
            among = labels.get(key) in ([value] if operator else [each.strip() for each in values.split(",")])
            if among == (operator == "!=" or membership == "notin"):
                return False
        elif (key in labels) == bool(absent):
            return False
    return bool(selector)


def address(pod: Object, port: int) -> str:
    host = pod["status"]["podIP"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
