"""What the injected containers ask for, such that their pod keeps its QoS class and still passes its quota."""

from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from phasetune.controller.kube.podspec.launch import Object

LIMITS = {"cpu": "500m", "memory": "256Mi"}
"""For a pod that needs limits where the chart sets none. Under a whole core, so that none is pinned for a sidecar."""


def _amount(container: Object, kind: str, name: str) -> Decimal:
    resources = container.get("resources") or {}
    limit = (resources.get("limits") or {}).get(name, 0)
    return Decimal(parse_quantity((resources.get(kind) or {}).get(name, limit)))


def fitted(spec: Object, wanted: Object) -> Object:
    if spec.get("resources"):
        return {}  # Containers share what the pod asks for as a whole, and may not add up to more.
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    # A quota on limits refuses a pod in which one container has none.
    limited = [name for name in LIMITS if all(_amount(each, "limits", name) for each in containers)]
    requests, limits = dict(wanted.get("requests") or {}), dict(wanted.get("limits") or {})
    for name in limited:
        limits.setdefault(name, max(LIMITS[name], requests.get(name, 0), key=parse_quantity))
    if limited == list(LIMITS) and all(
        _amount(each, "requests", name) == _amount(each, "limits", name) for each in containers for name in LIMITS
    ):
        requests |= {name: limits[name] for name in LIMITS}
    return wanted | {kind: amounts for kind, amounts in (("requests", requests), ("limits", limits)) if amounts}
