"""A receiver of OTLP over gRPC, made of the protocol's published stubs. It stands in for a collector."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def attributes(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.answers = threading.Event()  # while it is clear, an export hangs
        self.answers.set()
        self.num_exports = 0
        self._server = grpc.server(ThreadPoolExecutor())
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.endpoint = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def Export(self, request, context):
        self.num_exports += 1
        self.answers.wait()
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans, once the last has come."""
        spans = [span for span in self.spans if span.trace_id.hex() == trace_id]
        return spans if any(span.name == "llm_request" for span in spans) else None

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self.answers.set()
        self._server.stop(0).wait()
