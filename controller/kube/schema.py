"""The resources' schemas, from their models: as JSON Schema for editors, and as CRDs."""

from typing import Any

from phasetune.budget import BudgetSpec
from phasetune.controller.kube import names
from phasetune.slo import DURATION_PATTERN, InferenceSLO, Spec

Schema = dict[str, Any]
_PERCENTILE = r"^p[0-9]{1,2}([.][0-9]{1,4})?$"


def _seconds(value: str) -> str:
    return f"duration({value}.replace(' ', ''))"


_LEAST_GPUS = (
    "(has(p.replicas) && has(p.replicas.min) && p.replicas.min > 0 ? p.replicas.min : 1) *"
    " (has(p.gpusPerReplica) ? p.gpusPerReplica : 1)"
)
_WINDOW = _seconds("self.window")
# The checks that the model makes in Python, said again in CEL so that `kubectl apply` refuses the same files.
_RULES: dict[str, list[tuple[str, str]]] = {
    "Targets": [
        (
            f"self.all(k, k.matches('{_PERCENTILE}') && double(k.substring(1)) > 0.0)",
            "a key must be a percentile, like p95",
        ),
        (
            f"self.all(a, self.all(b, !a.matches('{_PERCENTILE}') || !b.matches('{_PERCENTILE}') || "
            f"double(a.substring(1)) >= double(b.substring(1)) || {_seconds('self[a]')} <= {_seconds('self[b]')}))",
            "a higher percentile has a tighter target than a lower one",
        ),
    ],
    "Duration": [(f"{_seconds('self')} > duration('0s')", "must be longer than zero")],
    **{
        kind: [("!has(self.min) || !has(self.max) || self.min <= self.max", "min is above max")]
        for kind in ("Range", "Replicas")
    },
    "Idle": [(f"{_seconds('self.after')} >= duration('1m')", "after must be 1m or more")],
    "BudgetSpec": [
        ("self.groups.all(a, self.groups.exists_one(b, a.name == b.name))", "two groups share a name"),
        (
            "self.groups.map(g, has(g.minGpus) ? g.minGpus : 0).sum() <= self.gpus",
            "the groups' minGpus add up to more than gpus",
        ),
    ],
    "PromptRange": [
        (
            "(has(self.above) || has(self.upTo)) && (!has(self.above) || !has(self.upTo) || self.above < self.upTo)",
            "give upTo, above, or both with above the smaller",
        )
    ],
    "Pool": [
        ("!has(self.manage) || !('order' in self.manage) || 'knobs' in self.manage", "order needs knobs in manage"),
        ("!has(self.endpoints)", "endpoints is refused in a cluster; use targetRef"),
        (
            "!has(self.batchCap) || !has(self.batchCap.min) || !has(self.tokenBudget) || !has(self.tokenBudget.max) || "
            "self.batchCap.min <= self.tokenBudget.max",
            "batchCap.min is above tokenBudget.max",
        ),
    ],
    "Schedule": [
        ("has(self.minReplicas) || (has(self.freezeKnobs) && self.freezeKnobs)", "add minReplicas or freezeKnobs")
    ],
    "Spec": [
        (
            "self.pools.all(p, (has(p.replicas) && has(p.replicas.min) && p.replicas.min == 0) == has(self.idle))",
            "scaling to zero takes both idle.after and replicas.min: 0 in every pool",
        ),
        (
            "!has(self.idle) || has(self.idle.wakeQuery) || (has(self.idle.wakeAnnotation) && self.idle.wakeAnnotation)"
            " || (has(self.schedules) && self.schedules.exists(s, has(s.minReplicas)))",
            "nothing would wake it; add idle.wakeQuery, idle.wakeAnnotation or a schedule with minReplicas",
        ),
        (
            f"!has(self.window) || ({_WINDOW} >= duration('30s') && {_WINDOW} <= duration('1h'))",
            "window must lie between 30s and 1h",
        ),
        (
            "size(self.pools) == 1 ? !has(self.pools[0].role) || self.pools[0].role == 'both' : "
            "['prefill', 'decode'].all(r, self.pools.exists(p, has(p.role) && p.role == r))",
            "pools must be one of role both, or one of role prefill and one of role decode",
        ),
        (
            "size(self.pools) == 1 || !has(self.pools[0].name) || !has(self.pools[1].name) || "
            "self.pools[0].name != self.pools[1].name",
            "two pools share a name",
        ),
        (
            f"!has(self.gpus) || !has(self.gpus.max) || self.pools.map(p, {_LEAST_GPUS}).sum() <= self.gpus.max",
            "the pools' minimum replicas need more than gpus.max",
        ),
    ],
}


def _structural(node: Schema, definitions: Schema, cluster: bool) -> Schema:
    """Inlines references and drops `or null`, as a CRD demands."""
    if "anyOf" in node:
        node = {**node, **next(each for each in node["anyOf"] if each.get("type") != "null")}
    kind = node.get("$ref", "").rpartition("/")[2]
    node = {**definitions.get(kind, {}), **node}
    kind = kind or (node["title"] if "properties" in node else "")
    keep = (
        "type",
        "description",
        "enum",
        "pattern",
        "minimum",
        "maximum",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "required",
    )
    result = {key: node[key] for key in keep if key in node}
    if "const" in node:
        result["enum"] = [node["const"]]
    if result.get("pattern") == DURATION_PATTERN:
        kind = "Duration"
    if "properties" in node:
        result["properties"] = {
            name: _structural(each, definitions, cluster) for name, each in node["properties"].items()
        }
        result |= {} if cluster or node.get("additionalProperties") is not False else {"additionalProperties": False}
        result |= {"minProperties": 1} if kind == "Objectives" else {}
    elif isinstance(node.get("additionalProperties"), dict):
        kind = "Targets"
        result |= {"additionalProperties": _structural(node["additionalProperties"], definitions, cluster)}
        result |= {"minProperties": 1, "maxProperties": node["maxProperties"]}
        result |= {} if cluster else {"propertyNames": {"pattern": _PERCENTILE}}
    elif "items" in node:
        result["items"] = _structural(node["items"], definitions, cluster)
    if kind == "Endpoint":
        result = {"x-kubernetes-preserve-unknown-fields": True} if cluster else {"anyOf": [{"type": "string"}, result]}
    if cluster and kind in _RULES:
        result["x-kubernetes-validations"] = [{"rule": rule, "message": message} for rule, message in _RULES[kind]]
    return result


def editor_schema() -> Schema:
    raw = InferenceSLO.model_json_schema()
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | _structural(raw, raw["$defs"], cluster=False)


def crd() -> Schema:
    raw = Spec.model_json_schema()
    spec = _structural(raw, raw["$defs"], cluster=True)
    spec["required"] = ["objectives", "pools"]
    pools = spec["properties"]["pools"]
    pools["minItems"] = 1
    # CEL cannot see a field without a type, so `endpoints` gets one. It is only there to be refused.
    pools["items"]["properties"]["endpoints"]["items"] = {"type": "string"}
    pools["items"]["x-kubernetes-validations"].append(
        {"rule": "has(self.targetRef)", "message": "targetRef is required"}
    )
    columns = {
        "Mode": ".status.mode",
        "Verdict": ".status.verdict",
        "Cause": ".status.cause",
        "In force": ".status.inForce",
        "Recommended": ".status.recommended",
    }
    printed = [{"name": name, "type": "string", "jsonPath": field} for name, field in columns.items()]
    return _definition("InferenceSLO", names.PLURAL, "Namespaced", spec, printed, shortNames=["islo"])


def budget_crd() -> Schema:
    raw = BudgetSpec.model_json_schema()
    columns = {
        "GPUs": ".spec.gpus",
        "In use": ".status.gpusInUse",
        "For all": ".status.gpusForAll",
        "Held back": ".status.heldBack",
    }
    printed = [{"name": name, "type": "integer", "jsonPath": field} for name, field in columns.items()]
    mode = {"name": "Mode", "type": "string", "jsonPath": ".spec.mode"}
    spec = _structural(raw, raw["$defs"], cluster=True)
    return _definition("GPUBudget", names.BUDGET_PLURAL, "Cluster", spec, [mode, *printed])


def _definition(kind: str, plural: str, scope: str, spec: Schema, printed: list[Schema], **more: list[str]) -> Schema:
    status = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *printed,
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {
            "openAPIV3Schema": {"type": "object", "required": ["spec"], "properties": {"spec": spec, "status": status}}
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Uninstalling must not delete what users wrote.
        "metadata": {"name": f"{plural}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), **more},
            "versions": [version],
        },
    }
