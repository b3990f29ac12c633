"""The flags that settle what a trace leaves open, for every command that reads one."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from phasetune.cli.common import count_option
from phasetune.sources.options import TimeUnit, TraceOptions

_FLAGS = {
    "time_unit": Annotated[TimeUnit | None, typer.Option(help="Of a trace's times, where it does not show.")],
    "latency_unit": Annotated[TimeUnit | None, typer.Option(help="Of a trace's latencies, where it does not show.")],
    "block_size": Annotated[
        int | None, count_option("The tokens that each of a trace's hash_ids stands for.", most=1 << 16)
    ],
    "run": Annotated[int | None, count_option("Which benchmark, where a result holds several.")],
}


def with_trace_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command the flags, and hands them to it as its parameter `trace_options`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        options = TraceOptions(**{name: given.pop(name) for name in _FLAGS})
        command(**given, trace_options=options)

    signature = inspect.signature(command)
    own = [each for name, each in signature.parameters.items() if name != "trace_options"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _FLAGS.items()
    ]
    run.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in own + added}
    return run
