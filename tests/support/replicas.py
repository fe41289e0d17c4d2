"""An engine and its worker as separate commands over TCP, configured by variables."""

import os

import grpc
import requests
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.servers import metric
from tests.support.services import Service, free_port

SECRET = "open sesame"


class Replica:
    def __init__(self, model):
        self.address, self.status = f"127.0.0.1:{free_port()}", {"engine": free_port(), "worker": free_port()}
        self.env = os.environ | {
            "OCTAVO_MODEL": model,
            "OCTAVO_ENGINE_ADDRESS": self.address,
            "OCTAVO_WORKER_ADDRESS": f"localhost:{free_port()}",
            "OCTAVO_LINK_SECRET": SECRET,
            "OCTAVO_STALL_TIMEOUT": "3",
            "OCTAVO_CPU_THREADS": "1",
            "OCTAVO_PORT": "tcp://127.0.0.1:9",
        }
        self.services = {}

    def start(self):
        for role, port in self.status.items():
            if role not in self.services or self.services[role].process.poll() is not None:
                self.services[role] = Service(role, "--status-address", f"127.0.0.1:{port}", env=self.env)
        return self

    def kill(self, role):
        self.services[role].process.kill()
        self.services[role].process.wait()

    def probes(self, role):
        url = f"http://127.0.0.1:{self.status[role]}"
        return [requests.get(url + path, timeout=10).status_code for path in ("/livez", "/readyz")]

    def grpc_health(self):
        with grpc.insecure_channel(self.address) as channel:
            asked = [HealthCheckRequest(service=name) for name in ("liveness", "readiness")]
            return [HealthStub(channel).Check(each).status == HealthCheckResponse.SERVING for each in asked]

    def in_flight(self):
        return metric(f"http://127.0.0.1:{self.status['engine']}", "octavo_requests_in_flight")

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        for role in self.services:
            self.kill(role)
