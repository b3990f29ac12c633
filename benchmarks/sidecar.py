"""The sidecar's CPU and memory, its limit on spans, and how `report` grows with its input. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from phasetune.lab.rig.builders import Metrics, random_requests, serving_metrics, span_batch, span_line
from phasetune.lab.rig.processes import DATA, PHASETUNE, free_port, sidecar

REAL_SCRAPE = DATA / "recordings/budget8192-cap1024/scrapes/0060s.prom"
SHAPES = random_requests(5000)


def usage(process) -> tuple[float, float]:
    """CPU seconds, and resident megabytes."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf(
        "SC_PAGESIZE"
    ) / 1e6


def batch(size: int, number: int, ago: float = 0.0) -> bytes:
    shapes = SHAPES[number * size % len(SHAPES) :][:size]
    return span_batch([each._replace(arrival=time.time() - ago - each.e2e) for each in shapes])


def measure_sidecar(folder: Path) -> None:
    scrape = REAL_SCRAPE.read_text() if REAL_SCRAPE.exists() else Metrics().text()
    with (
        serving_metrics(lambda: scrape) as engine,
        sidecar(engine, folder, "--listen-grpc", f"127.0.0.1:{free_port()}") as process,
        httpx.Client(
            base_url=process.url, headers={"content-type": "application/x-protobuf"}, trust_env=False, timeout=60
        ) as client,
    ):

        def counts() -> list[str]:
            time.sleep(2)
            return [
                line.partition("{")[2]
                for line in client.get("/metrics").text.splitlines()
                if line.startswith("phasetune_spans_total")
            ]

        for number in range(170):  # A full retention's worth, so that the window is as heavy as it gets.
            client.post("/v1/traces", content=batch(250, number, ago=5 * (170 - number)))
            time.sleep(0.02)
        began, (cpu, _) = time.monotonic(), usage(process)
        for second in range(60):
            if second % 5 == 0:
                client.post("/v1/traces", content=batch(250, second))
            client.get("/metrics")
            time.sleep(max(0.0, began + second + 1 - time.monotonic()))
        print(
            "50 requests/s, scraping and scraped once a second: "
            f"{(usage(process)[0] - cpu) / 60:.1%} of a core, {usage(process)[1]:.0f} MB"
        )
        began = time.monotonic()
        for number in range(2000):
            client.post("/v1/traces", content=batch(500, number))
            time.sleep(max(0.0, began + (number + 1) / 10 - time.monotonic()))
            if (number + 1) % 400 == 0:
                print(
                    f"{(number + 1) * 500:>9,} spans at {(number + 1) * 500 / (time.monotonic() - began):,.0f}/s: "
                    f"{usage(process)[1]:.0f} MB"
                )
        print(counts())
        flood, began = [batch(5000, number) for number in range(40)], time.monotonic()
        for body in flood:
            client.post("/v1/traces", content=body)
        print(f"200,000 more in {time.monotonic() - began:.1f} s: {counts()}, {usage(process)[1]:.0f} MB")


def measure_report(folder: Path) -> None:
    for thousands in (100, 1000):
        with (folder / "spans.jsonl").open("w") as file:
            for number in range(thousands):
                file.write(span_line([each._replace(arrival=each.arrival + 100 * number) for each in SHAPES[:1000]]))
        began = time.monotonic()
        child = subprocess.Popen([PHASETUNE, "report", folder / "spans.jsonl", "--json"], stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(child.pid, 0)
        print(
            f"report on {thousands},000 spans: exit {status}, "
            f"{time.monotonic() - began:.1f} s, {used.ru_maxrss / 1e3:.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ("sidecar", "report"):
            {"sidecar": measure_sidecar, "report": measure_report}[name](Path(scratch))
