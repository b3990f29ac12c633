"""`validate` and `run`."""

from pathlib import Path
from typing import Annotated

import typer

from phasetune.cli.common import Json, SloName, log_to_stderr, print_json, printable, say, seconds


def validate(files: Annotated[list[Path], typer.Argument(metavar="FILE...")], as_json: Json = False) -> None:
    """Check files of InferenceSLOs and GPUBudgets."""
    from phasetune.errors import InputError
    from phasetune.sources.files import read_resources

    names: list[str] = []
    budgets: list[str] = []
    problems = []
    for file in files:
        try:
            for each in read_resources(file):
                (budgets if each.kind == "GPUBudget" else names).append(f"{file}: {each.metadata.name}")
        except InputError as error:
            problems += str(error).splitlines()
    if as_json:
        print_json(
            {"valid": not problems, "slos": names, "problems": problems} | ({"budgets": budgets} if budgets else {})
        )
    else:
        for name in names + budgets:
            print(printable(f"{name} is valid"))
    if problems:
        raise InputError("\n".join(problems))


def run(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An InferenceSLO with endpoints. Edits take effect live.")
    ],
    name: SloName = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: .phasetune/NAME beside FILE.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve a status page and /metrics.")] = None,
    duration: Annotated[str | None, typer.Option(metavar="DURATION", help="Stop after this long.")] = None,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="Between decisions.")] = "5s",
    as_json: Annotated[bool, typer.Option("--json", help="Print the final status as one JSON object.")] = False,
) -> None:
    """Hold an SLO on local engines. Only mode Apply changes anything."""
    import asyncio
    import time

    from phasetune.controller.decide.state import Decision
    from phasetune.controller.local.runner import run_locally

    def tell(decision: Decision) -> None:
        clock = time.strftime("%H:%M:%S", time.localtime(decision.time))
        text = f"{clock} {decision.kind:<12} {decision.pool and decision.pool + ': '}{decision.reason}"
        say(text) if as_json else print(printable(text), flush=True)

    log_to_stderr()
    limit = seconds(duration, "--duration") if duration else None
    status = asyncio.run(run_locally(file, name, state_dir, listen, seconds(interval, "--interval"), limit, tell))
    if as_json:
        print_json(status)
