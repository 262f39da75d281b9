"""An OTLP/HTTP receiver on loopback, which decodes what it is sent."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


def clear_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


class Receiver(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.headers = []
        self.spans = []
        self.resources = {}
        """The attributes of each span's resource, by the span's id."""
        self.metrics = []
        self.refusals = {}
        """The status with which to refuse a path."""
        self.accepts = lambda body: True
        """A request that this turns down is refused as too large."""

    def points(self, name, **wanted):
        """A metric's data points in every export so far. Dots in `wanted` are written as two underscores."""
        wanted = {key.replace("__", "."): value for key, value in wanted.items()}
        return [
            point
            for metric in self.metrics
            if metric.name == name
            for point in getattr(metric, metric.WhichOneof("data")).data_points
            if wanted.items() <= attributes(point).items()
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.headers.append(self.headers)
        status = self.server.refusals.get(self.path, 200 if self.server.accepts(body) else 413)
        if status == 200:
            {"/v1/traces": self._take_spans, "/v1/metrics": self._take_metrics}[self.path](body)
        self.send_response(status)
        self.end_headers()

    def _take_spans(self, body):
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            spans = [span for scope in batch.scope_spans for span in scope.spans]
            self.server.resources |= dict.fromkeys(
                (span.span_id for span in spans), attributes(batch.resource)
            )
            self.server.spans += spans

    def _take_metrics(self, body):
        for batch in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            self.server.metrics += [metric for scope in batch.scope_metrics for metric in scope.metrics]

    def log_message(self, *_):
        pass


@contextmanager
def otlp_receiver(port=0):
    with Receiver(port) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
