"""Decides from the `OTEL_*` variables whether there are traces. Only then is the SDK imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from twisted.logger import LogLevel

from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from permafrost.telemetry.spans import Spans


class Traces:
    def __init__(self, environ: Mapping[str, str], metrics: Metrics) -> None:
        self.spans: Spans | None = None
        self._environ = environ
        self._count = metrics.counter(
            "spans", "Spans that were handed to the collector.", result=("sent", "failed")
        )

    def start(self) -> None:
        """A fault here stops nothing, since the variables may be meant for another program."""
        exporters = self._variable("TRACES_EXPORTER").replace(",", " ").split()
        is_wanted = exporters or self._otlp("ENDPOINT")
        if not is_wanted or "none" in exporters or self._variable("SDK_DISABLED") == "true":
            return
        if exporters and "otlp" not in exporters:
            reason = "OTEL_TRACES_EXPORTER can only be otlp"
        elif self._otlp("PROTOCOL") == "grpc":
            reason = "gRPC is not supported; set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf"
        else:
            try:
                from permafrost.telemetry.spans import Spans

                self.spans = Spans(self._count)
                log("traces_on")
                return
            except ImportError:
                reason = "the OTEL_* variables ask for traces; pip install 'permafrost[traces]'"
            except Exception as error:  # its message may quote a header
                reason = f"an OTEL_* variable has a bad value ({type(error).__name__})"
        log("traces_off", LogLevel.warn, reason=reason)

    def _otlp(self, name: str) -> str:
        own = self._variable(f"EXPORTER_OTLP_TRACES_{name}")
        return own or self._variable(f"EXPORTER_OTLP_{name}")

    def _variable(self, name: str) -> str:
        return self._environ.get(f"OTEL_{name}", "").strip().lower()
