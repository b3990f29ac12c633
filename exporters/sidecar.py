"""The sidecar's routes."""

import math
import time
from collections import Counter
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request, Response
from prometheus_client.core import Metric as Family

from phasetune.errors import InputError
from phasetune.exporters.client import OBSERVATION, OBSERVATION_PATH
from phasetune.exporters.families import (
    EXPOSITION_TYPE,
    distribution_families,
    exposition,
    state_families,
    window_families,
)
from phasetune.exporters.intake import JSON, MAX_BATCH_BYTES, PROTOBUF, Intake, inflated
from phasetune.exporters.watcher import Watcher
from phasetune.exporters.web import bounded_body, plain_app

WINDOW_CACHE_SECONDS = 5.0


class Sidecar:
    def __init__(
        self, watcher: Watcher, window: float, forward_url: str | None = None, remote_spans: bool = True
    ) -> None:
        self.watcher, self.window, self.remote_spans = watcher, window, remote_spans
        self.failures: Counter[str] = Counter()
        self.intake = Intake(watcher, self.failures, forward_url)
        self._merged: tuple[float, list[Family]] = (-math.inf, [])

    def families(self) -> list[Family]:
        recorder, now = self.watcher.recorder, time.time()
        with self.watcher.lock:
            # Merging the window is most of a scrape's cost.
            if abs(now - self._merged[0]) > WINDOW_CACHE_SECONDS:
                self._merged = now, list(window_families(recorder.observe(self.window, now, detail=False)))
            return [*distribution_families(recorder), *self._merged[1], *state_families(recorder, now, self.failures)]

    def app(self) -> FastAPI:
        app = plain_app()

        @app.get("/healthz")
        async def health() -> Response:
            return Response("ok\n", media_type="text/plain")

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(exposition(self.families()), media_type=EXPOSITION_TYPE)

        @app.get(OBSERVATION_PATH)
        async def observation(
            seconds: Annotated[float, Query(ge=0, le=1e7)] = self.window, detail: bool = True
        ) -> Response:
            return Response(OBSERVATION.dump_json(self.watcher.observe(seconds, detail)), media_type=JSON)

        @app.post("/v1/traces")
        async def traces(request: Request) -> Response:
            peer = request.client.host.removeprefix("::ffff:") if request.client else ""
            if not self.remote_spans and peer not in ("127.0.0.1", "::1"):
                raise HTTPException(403, "this sidecar takes spans only from its own pod")
            content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            if content_type not in (PROTOBUF, JSON):
                raise HTTPException(415, f"send OTLP as {PROTOBUF} or {JSON}")
            body = await bounded_body(request, MAX_BATCH_BYTES)
            try:
                self.intake.receive(inflated(body, request.headers.get("content-encoding", "")), content_type)
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            return Response(b"{}" if content_type == JSON else b"", media_type=content_type)

        return app
