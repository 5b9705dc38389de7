"""Writes finished spans through OpenTelemetry's SDK, whose own thread sends them in batches."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import Counter
from twisted.logger import LogLevel

from permafrost import __version__
from permafrost.telemetry.logs import log


class _Exporter(OTLPSpanExporter):
    report: Callable[[int, bool], None]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        with suppress(Exception):
            result = super().export(spans)
        self.report(len(spans), result is SpanExportResult.SUCCESS)
        return result


class Spans:
    def __init__(self, count: Counter) -> None:
        # The SDK would write to stderr from the reactor, and may quote a header with a key in it.
        logger = logging.getLogger("opentelemetry")
        logger.handlers, logger.propagate = [logging.NullHandler()], False
        self.is_failing = False
        self._count = count
        own = {"service.name": "permafrost", "service.version": __version__}
        resource = Resource.create()
        is_named = not str(resource.attributes["service.name"]).startswith("unknown_service")
        resource = Resource(own).merge(resource) if is_named else resource.merge(Resource(own))
        exporter = _Exporter()
        exporter.report = self._report
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("permafrost", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def write(
        self,
        name: str,
        traceparent: str,
        times: tuple[float, float],
        attributes: Mapping[str, str | int | float],
    ) -> None:
        parent = self._propagator.extract({"traceparent": traceparent}, Context())
        start, end = (int(at * 1e9) for at in times)
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes, start_time=start)
        if "error.type" in attributes:
            span.set_status(StatusCode.ERROR)
        span.end(end)

    def close(self) -> None:
        """Blocks until the last spans have gone."""
        self._provider.shutdown()

    def _report(self, spans: int, arrived: bool) -> None:
        self._count.labels("sent" if arrived else "failed").inc(spans)
        if not (arrived or self.is_failing):
            log("traces_failing", LogLevel.warn, reason="the collector does not take the spans")
        self.is_failing = not arrived
