"""`rules` and `dashboards`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from phasetune.cli.common import labels, say


def rules(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Without it, rules that follow the controller.")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="With FILE: which sidecars.")] = None,
    prometheus_rule: Annotated[bool, typer.Option("--prometheus-rule", help="For the Prometheus Operator.")] = False,
    rule_label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Of the PrometheusRule.")] = None,
    runbook_url: Annotated[str, typer.Option(metavar="URL", help="Where you serve the runbooks.")] = "docs/runbooks.md",
) -> None:
    """Print Prometheus recording rules and burn-rate alerts."""
    import yaml

    from phasetune.dashboards.rules import file_rules, general_rules
    from phasetune.sources.files import read_slos

    groups = (
        [g for slo in read_slos(file) for g in file_rules(slo, labels(label), runbook_url)]
        if file
        else general_rules(runbook_url)
    )
    document: dict[str, object] = {"groups": groups}
    if prometheus_rule:
        metadata = {"name": groups[0]["name"], "labels": labels(rule_label)}
        document = {
            "apiVersion": "monitoring.coreos.com/v1",
            "kind": "PrometheusRule",
            "metadata": metadata,
            "spec": document,
        }
    # By way of JSON, so that shared labels do not become YAML anchors.
    print(yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, width=1000), end="")


def dashboards(
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write JSON files here.")] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Push to this Grafana.")] = None,
    folder: Annotated[str, typer.Option(help="Grafana's folder; it is made if need be.")] = "phasetune",
    token: Annotated[
        str | None, typer.Option(envvar="GRAFANA_TOKEN", show_envvar=True, help="Of a service account.")
    ] = None,
) -> None:
    """Write the Grafana dashboards, or push them."""
    from phasetune.dashboards import grafana
    from phasetune.errors import InputError
    from phasetune.sources.files import write_text
    from phasetune.sources.http import checked_url

    if not output and not (url and token):
        raise InputError("give --output DIR, or --url with a token in GRAFANA_TOKEN")
    built = grafana.dashboards()
    for uid, dashboard in built.items() if output else ():
        write_text((output or Path()) / f"{uid}.json", json.dumps(dashboard, indent=1) + "\n")
        say(f"Wrote {output}/{uid}.json")
    if url:
        from phasetune.dashboards.push import push

        if not token:
            raise InputError("--url needs a token in GRAFANA_TOKEN")
        for uid, outcome in push(checked_url(url), token, folder, built):
            print(f"{uid}: {outcome}")
