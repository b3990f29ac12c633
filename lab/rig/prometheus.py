import contextlib

import httpx
import yaml

from phasetune.lab.rig.processes import ROOT, free_port, running

PROMTOOL = ROOT / ".tools" / "promtool"


@contextlib.contextmanager
def prometheus(folder, targets, rule_files=()):
    """`targets` maps each URL to its labels. Yields the server's URL and a function for instant queries."""
    statics = [{"targets": [url.removeprefix("http://")], "labels": labels} for url, labels in targets.items()]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": list(map(str, rule_files)),
        "scrape_configs": [{"job_name": "test", "honor_labels": True, "static_configs": statics}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/tsdb",
        f"--web.listen-address={url[7:]}",
    ]

    def query(expression):
        answer = httpx.post(f"{url}/api/v1/query", data={"query": expression}, trust_env=False, timeout=30).json()
        assert answer["status"] == "success", (expression, answer)
        return [(series["metric"], float(series["value"][1])) for series in answer["data"]["result"]]

    with running([ROOT / ".tools" / "prometheus", *flags], folder / "prometheus.log", f"{url}/-/ready"):
        yield url, query
