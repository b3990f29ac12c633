"""vLLM's command line, read as vLLM's own parser reads it."""

import re

UNKNOWN = "\x01"
"""Stands for the value of a variable that only the running container knows."""
OWN_API_SERVER = {
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
}
"""By their short forms. With any of these, each pod of a data-parallel group takes requests itself."""
UNCHUNKED = ("disable-chunked-prefill", "no-enable-chunked-prefill")
READ = (
    *("host", "port", "uds", "ssl-certfile", "grpc", "headless", "config", "shutdown-timeout"),
    *("max-num-batched-tokens", "max-num-scheduled-tokens", "max-num-seqs", "max-model-len"),
    *("performance-mode", *UNCHUNKED),
    *("disable-log-stats", "otlp-traces-endpoint", "scheduler-cls"),
    *OWN_API_SERVER.values(),
)
_SWITCHES = ("enable-", "disable-", "no-", "enforce-", "trust-")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def full_name(flag: str) -> str:
    """vLLM takes any start of a name that fits one flag only, and refuses to run with one that fits several."""
    name = flag.lstrip("-").replace("_", "-")
    if not flag.startswith("--"):
        return OWN_API_SERVER.get(flag, flag)
    fitting = [each for each in READ if each.startswith(name)]
    return fitting[0] if len(fitting) == 1 else name


def named_in(text: str) -> set[str]:
    return {full_name(flag) for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)}


def parse(words: list[str]) -> tuple[dict[str, str], str]:
    """The flags by their full names, and why there may be more."""
    flags, doubt, waiting, positional = {}, "", None, 0
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            flag, equals, value = word.partition("=")
            flags[full_name(flag)] = value
            waiting = None if equals else full_name(flag)
        elif waiting and not (word == UNKNOWN and waiting.startswith(_SWITCHES)):
            flags[waiting], waiting = word, None
        else:
            positional += 1
            if word == UNKNOWN and (flags or positional > 1):
                doubt = "its command holds a variable whose value may be more flags"
    if "config" in flags or "" in flags:
        doubt = doubt or "its flags may come from a --config file"
    return flags, doubt


def number(value: str) -> int | None:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", value)
    return int(float(match[1]) * _SCALES[match[2]]) if match else None
