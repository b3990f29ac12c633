"""What is added to a pod, as a pure function. Where it cannot be sure it adds less, and says why."""

import re
from dataclasses import dataclass, field

from phasetune.controller.kube import names
from phasetune.controller.kube.podspec.launch import Launch, Object, find_launch, identity, is_worker
from phasetune.knobs import Knobs, knob_file_text

LIBRARY, LIVE, KNOBS = "/phasetune/lib", "/phasetune/live", "/phasetune/knobs"
VOLUMES = {LIBRARY: "phasetune-lib", LIVE: "phasetune-live", KNOBS: "phasetune-knobs"}
PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
# A native sidecar that exits makes its whole pod unready, so a shell outlives the exporter and restarts it.
SUPERVISOR = "trap 'kill $!; exit 0' TERM; while :; do phasetune exporter \"$@\" & wait $!; sleep 2; done"


@dataclass(frozen=True)
class Sidecar:
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: list[str] = field(default_factory=list)
    resources: Object = field(default_factory=dict)
    extra_args: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Injection:
    added: tuple[str, ...]
    """Of `metrics`, `spans` and `live`."""
    notes: tuple[str, ...]
    patch: list[Object]


def _variable(container: Object, name: str) -> Object | None:
    return next((each for each in reversed(container.get("env", ())) if each["name"] == name), None)


def _no_sidecar(pod: Object, launch: Launch | None) -> str | None:
    spec = pod["spec"]
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    ports = {port.get("containerPort") for container in containers for port in container.get("ports", ())}
    taken = {each["name"] for each in (*containers, *spec.get("volumes", ()))}
    if launch is None:
        return f"cannot tell which container is vLLM; name it in the annotation {names.CONTAINER}"
    if spec.get("hostNetwork"):
        return "the pod uses the node's network, where two sidecars would want one port"
    if {names.SIDECAR_PORT, names.SIDECAR_GRPC_PORT} & (ports | {launch.port}):
        return f"the pod already uses port {names.SIDECAR_PORT} or {names.SIDECAR_GRPC_PORT}"
    if taken & {names.SIDECAR, names.INSTALLER, *VOLUMES.values()}:
        return "the pod already has a container or volume with one of phasetune's names"
    if {"ssl-certfile", "uds"} & launch.flags.keys():
        return "the engine does not serve plain HTTP on a port"
    return None


def _no_spans(launch: Launch) -> str | None:
    return launch.doubt or ("it has its own tracing endpoint" if launch.mentions("--otlp-traces-endpoint") else None)


def _no_live(launch: Launch) -> str | None:
    script = " ".join([*launch.container.get("command", ()), *launch.container.get("args", ())])
    if launch.mentions("--scheduler-cls"):
        return "it has its own scheduler class"
    if any("PYTHONPATH" not in value for value in re.findall(r"PYTHONPATH=(\S*)", script)):
        return "its command replaces PYTHONPATH"
    return launch.doubt or None


def inject(
    pod: Object, sidecar: Sidecar, knobs: Knobs | None = None, limit: tuple[str, str] | None = None
) -> Injection:
    """`limit` is the highest level known to work for this workload, and why."""
    annotations = dict(pod["metadata"].get("annotations") or {})
    asked, launch, notes = (pod["metadata"].get("labels") or {}).get(names.LEVEL, "none"), find_launch(pod), []
    already = any(each["name"] == names.SIDECAR for each in pod["spec"].get("initContainers", ()))
    if asked == "none" or is_worker(pod, launch) or (already and names.INJECTED in annotations):
        return Injection((), (), [])
    if asked not in names.LEVELS:
        notes.append(f"{names.LEVEL} must be metrics, spans or live")
    level = names.LEVELS.index(asked) if asked in names.LEVELS else 0
    if limit and names.LEVELS.index(limit[0]) < level:
        level = names.LEVELS.index(limit[0])
        notes.append(f"backed off to {limit[0]}: {limit[1]}")
    added = list(names.LEVELS[1 : level + 1])
    if added and (reason := _no_sidecar(pod, launch)):
        added, notes = [], [*notes, f"no sidecar: {reason}"]
    for name, obstacle in (("spans", _no_spans), ("live", _no_live)):
        if launch and name in added and (reason := obstacle(launch)):
            added.remove(name)
            notes.append(f"no {name}: {reason}")
    annotations.pop(names.INJECTED, None)
    annotations[names.IDENTITY] = identity(pod | {"metadata": {"annotations": annotations}}, launch)
    annotations[names.INJECTED] = ",".join(added) or "none"
    annotations |= {names.NOTE: "; ".join(notes)} if notes else {}
    annotations |= {names.KNOBS: knob_file_text(knobs)} if knobs and "live" in added else {}
    changes = {"/metadata/annotations": annotations} | (
        _spec_changes(pod["spec"], launch, sidecar, added) if launch and added else {}
    )
    return Injection(
        tuple(added), tuple(notes), [{"op": "add", "path": at, "value": value} for at, value in changes.items()]
    )


def _spec_changes(spec: Object, launch: Launch, sidecar: Sidecar, added: list[str]) -> Object:
    container = launch.container
    flags, env, mounts = [], list(container.get("env", ())), list(container.get("volumeMounts", ()))
    volumes, starters = list(spec.get("volumes", ())), list(spec.get("initContainers", ()))
    host = (
        "127.0.0.1" if launch.flags.get("host", "") in ("", "0.0.0.0", "::", "127.0.0.1", "localhost") else "$(POD_IP)"
    )
    exporter: Object = _container(spec, sidecar, names.SIDECAR) | {
        "restartPolicy": "Always",
        "command": ["sh", "-c", SUPERVISOR, "sh"],
        "args": [
            f"--engine=http://{host}:{launch.port}",
            f"--listen=:{names.SIDECAR_PORT}",
            "--local-spans-only",
            *sidecar.extra_args,
        ],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "ports": [{"name": names.SIDECAR, "containerPort": names.SIDECAR_PORT}],
    }
    if "spans" in added:
        protocol = _variable(container, PROTOCOL)
        if protocol and protocol.get("value") == "grpc":
            flags.append(f"--otlp-traces-endpoint=grpc://127.0.0.1:{names.SIDECAR_GRPC_PORT}")
            exporter["args"].append(f"--listen-grpc=127.0.0.1:{names.SIDECAR_GRPC_PORT}")
        else:
            flags.append(f"--otlp-traces-endpoint=http://127.0.0.1:{names.SIDECAR_PORT}/v1/traces")
            env += [] if protocol else [{"name": PROTOCOL, "value": "http/protobuf"}]
    if "live" in added:
        flags.append("--scheduler-cls=phasetune_scheduler.LiveScheduler")
        env = _with_library(container, env)
        env += [
            {"name": "PHASETUNE_LIVE_DIR", "value": LIVE},
            {"name": "PHASETUNE_KNOB_FILE", "value": f"{KNOBS}/knobs.json"},
        ]
        library, live, knobs = ({"name": name, "mountPath": at} for at, name in VOLUMES.items())
        item = {"path": "knobs.json", "fieldRef": {"fieldPath": f"metadata.annotations['{names.KNOBS}']"}}
        volumes += [{"name": each["name"], "emptyDir": {}} for each in (library, live)]
        volumes.append({"name": knobs["name"], "downwardAPI": {"items": [item]}})
        mounts += [library | {"readOnly": True}, live, knobs]
        command = ["phasetune", "install-scheduler", LIBRARY]
        starters.append(_container(spec, sidecar, names.INSTALLER) | {"command": command, "volumeMounts": [library]})
        exporter["args"].append(f"--live-dir={LIVE}")
        exporter["volumeMounts"] = [live | {"readOnly": True}]
    changed = container | (launch.with_flags(flags) | {"env": env, "volumeMounts": mounts} if flags else {})
    secrets = list(spec.get("imagePullSecrets", ()))
    return {
        "/spec/containers": [changed if each is container else each for each in spec["containers"]],
        "/spec/initContainers": [*starters, exporter],
        "/spec/volumes": volumes,
        "/spec/imagePullSecrets": secrets
        + [{"name": name} for name in sidecar.pull_secrets if {"name": name} not in secrets],
    }


def _with_library(container: Object, env: list[Object]) -> list[Object]:
    own = _variable(container, "PYTHONPATH")
    if own and "valueFrom" not in own:
        return [
            each | {"value": f"{each.get('value', '')}:{LIBRARY}".lstrip(":")} if each is own else each for each in env
        ]
    # Kubernetes fills this in from the earlier entry or from envFrom. Unfilled, it is a folder that is not there.
    return [
        *env,
        {"name": "PYTHONPATH", "value": f"$(PYTHONPATH):{LIBRARY}" if own or container.get("envFrom") else LIBRARY},
    ]


def _container(spec: Object, sidecar: Sidecar, name: str) -> Object:
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    # The image has a user of its own, which a pod that runs as root would override.
    security |= {"runAsUser": 65532} if spec.get("securityContext", {}).get("runAsUser") == 0 else {}
    return {
        "name": name,
        "image": sidecar.image,
        "imagePullPolicy": sidecar.pull_policy,
        "resources": sidecar.resources,
        "securityContext": security,
    }
