"""Two ranks against one, over NCCL on a GPU and over gloo in the interpreter.

The ranks are two nodes on loopback. NCCL refuses two ranks on one GPU, unless each names a host of its own. It does not
support that, so with one GPU a failure here may be NCCL's.
"""

import os
import secrets
import sys

import torch

from benchmarks.gpu_check.client import Client, as_arguments, logged
from benchmarks.gpu_check.record import report
from benchmarks.gpu_check.workload import WORKLOADS
from octavo_proto.steps import Sampling
from tests.support.in_process import generate, load
from tests.support.services import Service, free_port

_MODEL = "shape:toy"
_PROMPT = [5, 6, 7]
_TOLERANCE = 1e-4


def node_environment(rank: int, secret: str) -> dict[str, str]:
    environment = os.environ | {"OCTAVO_LINK_SECRET": secret, "NCCL_DEBUG": "WARN"}
    if torch.cuda.device_count() > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[rank]
    return environment | {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def main(device: str) -> None:
    workload = WORKLOADS[device]
    count = workload.checked_tokens
    flags = workload.flags | {"dtype": "float32", "kv_cache_memory_bytes": "16M", "max_num_seqs": 4}
    group = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    secret = secrets.token_hex()
    client = Client()

    def node(command: str, rank: int, **more: object) -> Service:
        arguments = as_arguments(flags | group | {"node_rank": rank} | more)
        return Service(command, _MODEL, *arguments, env=node_environment(rank, secret))

    with logged(node("worker", rank=1)) as follower, logged(node("serve", rank=0, port=client.port)) as leader:
        (outputs,) = generate(load(_MODEL, **flags), [(_PROMPT, count, Sampling(logprobs=0))])
        client.wait_for(leader, follower)
        reply = client.post("/v1/completions", prompt=_PROMPT, max_tokens=count, temperature=0, logprobs=0)
    on_two = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"])
    on_one = torch.tensor([output.logprobs.logprob for output in outputs])
    error = (on_two - on_one).abs().max().item()
    report(error=error)
    assert error <= _TOLERANCE


if __name__ == "__main__":
    main(*sys.argv[1:])
