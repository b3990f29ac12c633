"""How a pod starts vLLM: its flags, how sure those are, and where more can go."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from phasetune.controller.kube import names
from phasetune.controller.kube.podspec.shell import vllm_commands
from phasetune.knobs import Knobs

Object = dict[str, Any]
SHELLS = ("sh", "bash", "dash", "ash", "zsh")
UNKNOWN = "\x01"
"""Stands for the value of a variable that only the running container knows."""
_VARIABLE = re.compile(r"\$\((\w+)\)|\$\{(\w+)(?::?-([^}]*))?\}|\$([A-Za-z_]\w*)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


@dataclass(frozen=True)
class Launch:
    container: Object
    words: tuple[str, ...] = ()
    doubt: str = ""
    """Why flags cannot be added safely."""
    script_place: tuple[int, int] | None = None
    """The index of the script among command and args, and the place in it."""
    flags: dict[str, str] = field(default_factory=dict)

    def mentions(self, flag: str) -> bool:
        """Anywhere at all, since a script may build its flags in ways that cannot be followed."""
        texts = [*self.container.get("command", ()), *self.container.get("args", ())]
        texts += [variable.get("value", "") for variable in self.container.get("env", ())]
        return any(flag in text.replace("_", "-") for text in texts)

    def number(self, flag: str) -> int | None:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", self.flags.get(flag, ""))
        return int(float(match[1]) * _SCALES[match[2]]) if match else None

    @property
    def port(self) -> int:
        if stated := self.number("port"):
            return stated
        probes = [self.container.get(kind, {}).get("httpGet", {}) for kind in ("readinessProbe", "startupProbe")]
        ports = [probe.get("port") for probe in probes] + [
            each["containerPort"] for each in self.container.get("ports", ())
        ]
        return (
            next((port for port in ports if isinstance(port, int)), 8000)
            if self.doubt or "port" in self.flags
            else 8000
        )

    def knobs(self, default: Knobs) -> Knobs:
        budget = self.number("max-num-batched-tokens") or default.token_budget
        return Knobs(budget, self.number("max-num-seqs") or min(default.batch_cap, budget))

    def with_flags(self, flags: list[str]) -> Object:
        """The container's `command` and `args`. The flags must need no quoting."""
        command, args = list(self.container.get("command", ())), list(self.container.get("args", ()))
        if self.script_place is None:
            args += flags
        else:
            index, place = self.script_place
            words, index = (command, index) if index < len(command) else (args, index - len(command))
            words[index] = " ".join([words[index][:place], *flags]) + words[index][place:]
        return {key: value for key, value in (("command", command), ("args", args)) if value}


def _environment(container: Object) -> dict[str, str]:
    return {
        each["name"]: UNKNOWN if "valueFrom" in each else each.get("value", "") for each in container.get("env", ())
    }


def _expanded(text: str, values: dict[str, str], otherwise: str, shell: bool) -> str:
    def value(match: re.Match[str]) -> str:
        if not shell and not match[1]:
            return match[0]
        return values.get(match[1] or match[2] or match[4]) or (otherwise or match[3] or "")

    return _VARIABLE.sub(value, text)


def _parsed(launch: Launch, words: list[str]) -> Launch:
    flags, doubt, waiting, positional = {}, launch.doubt, None, 0
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            name, equals, value = word.lstrip("-").partition("=")
            flags[name.replace("_", "-")] = value
            waiting = None if equals else name.replace("_", "-")
        elif waiting and not (
            word == UNKNOWN and waiting.startswith(("enable-", "disable-", "no-", "enforce-", "trust-"))
        ):
            flags[waiting], waiting = word, None
        else:
            positional += 1
            if word == UNKNOWN and (flags or positional > 1):
                doubt = doubt or "its command holds a variable whose value may be more flags"
    if "config" in flags or "" in flags:
        doubt = doubt or "its flags may come from a --config file"
    return replace(launch, words=tuple(words), flags=flags, doubt=doubt)


def _from_script(container: Object, words: list[str], index: int, otherwise: str) -> Launch | None:
    script, values = words[index], _environment(container)
    commands = list(vllm_commands(script))
    if not commands:
        return None
    start, end, quoted, runs = commands[-1]
    assigned = re.findall(r"(?:^|[\s;])(\w+)=(\"[^\"]*\"|'[^']*'|[^\s;]*)", script[:start])
    for name, value in assigned:
        once = [other for other, _ in assigned].count(name) == 1 and "$(" not in value
        # What the script itself assigns is in plain sight, where `mentions` finds any flag in it.
        values[name] = _expanded(value.strip("\"'"), values, otherwise, True) if once else "?"
    text = script[start:end].replace("\\\n", " ")
    text = re.sub(
        r"\"?\$\{?[@*]\}?\"?", lambda _: shlex.join(words[index + 2 :]), text.replace('\\"', '"') if quoted else text
    )
    doubt = "its script starts vLLM in more than one place" if len(commands) > 1 else ""
    doubt = doubt or ("" if runs else "its script builds the command in a variable")
    try:
        parsed = shlex.split(_expanded(text, values, otherwise, True))
    except ValueError:
        parsed, doubt = [], "its script's quoting cannot be followed"
    return _parsed(Launch(container, doubt=doubt, script_place=(index, end)), parsed)


def _from_container(container: Object) -> Launch | None:
    words = [*container.get("command", ()), *container.get("args", ())]
    otherwise = UNKNOWN if container.get("envFrom") else ""
    programs = [PurePosixPath(word).name for word in words]
    for at in (at for at, program in enumerate(programs[:3]) if program in SHELLS):
        index = next((i for i in range(at + 1, len(words)) if words[i][:1] != "-" and words[i] != "pipefail"), None)
        if index and any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words[at + 1 : index]):
            return _from_script(container, words, index, otherwise)
    expanded = [_expanded(word, _environment(container), otherwise, False) for word in words]
    for at in range(1, len(words)):
        if (programs[at - 1], words[at]) == ("vllm", "serve") or words[at].startswith("vllm.entrypoints."):
            return _parsed(Launch(container), expanded[at + 1 :])
    if not container.get("command") and words and _looks_like_vllm(container):
        return _parsed(Launch(container), expanded)
    return None


def _looks_like_vllm(container: Object) -> bool:
    image = container.get("image", "").rpartition("/")[2]
    return bool(re.search("vllm|llm-d-(cuda|rocm|xpu|cpu)", image)) and not re.search("router|proxy|sidecar", image)


def find_launch(pod: Object) -> Launch | None:
    """None where it is not plain which container is the engine."""
    containers = pod["spec"]["containers"]
    if named := (pod["metadata"].get("annotations") or {}).get(names.CONTAINER):
        containers = [container for container in containers if container["name"] == named]
    found = [launch for container in containers if (launch := _from_container(container))]
    if found:
        return found[0] if len(found) == 1 else None
    likely = containers if len(containers) == 1 else list(filter(_looks_like_vllm, containers))
    return Launch(likely[0], doubt="its command does not show how vLLM is started") if len(likely) == 1 else None


def is_worker(pod: Object, launch: Launch | None) -> bool:
    """Of a replica that spans several pods, only the head serves metrics."""
    index = (pod["metadata"].get("labels") or {}).get("leaderworkerset.sigs.k8s.io/worker-index", "0")
    return index != "0" or bool(launch and "headless" in launch.flags)


def gpu_count(spec: Object) -> int:
    limits = [each.get("resources", {}).get("limits", {}) for each in spec.get("containers", ())]
    return sum(int(n) for each in limits for name, n in each.items() if name.endswith("/gpu") and str(n).isdecimal())


def placement(spec: Object) -> str:
    """What the pod says about the kind of node, and so of GPU, that it runs on."""
    return json.dumps([spec.get("nodeSelector"), spec.get("affinity", {}).get("nodeAffinity")], sort_keys=True)


def identity(pod: Object, launch: Launch | None) -> str:
    """A digest of image, model, arguments and GPU type. The webhook notes it before it changes the arguments."""
    annotations = pod["metadata"].get("annotations") or {}
    if names.INJECTED in annotations and names.IDENTITY in annotations:
        return str(annotations[names.IDENTITY])
    container = launch.container if launch else pod["spec"]["containers"][0]
    words = json.dumps([container.get("command"), container.get("args")])
    settings = {
        name: value
        for name, value in _environment(container).items()
        if (name.startswith("VLLM_") or re.search(rf"\$[({{]?{re.escape(name)}\b", words))
        and not name.startswith("LWS_")
    }
    devices = {name: n for name, n in container.get("resources", {}).get("limits", {}).items() if "/" in name}
    parts = [container.get("image"), words, settings, devices, placement(pod["spec"])]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
