"""A stand-in for a worker, with no model. It answers each step at once, or at a fixed pace."""

import itertools
import sys
import time

import msgspec
import zmq

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Attach, Capacity, StepResult, ToWorker, WorkerInfo
from octavo_runtime import zmq_link
from octavo_runtime.model_files import ModelFiles

address, model, max_num_seqs, num_blocks, step_seconds = sys.argv[1:]
files = ModelFiles.open(model)
capacity = Capacity(int(num_blocks), 16, 1 << 20, int(max_num_seqs), 8192)
identity = PROTOCOL_VERSION, model, files.commit, files.tokenizer_hash(), "bfloat16"
info = WorkerInfo(*identity, files.read_json("config.json")["vocab_size"], capacity, files.config_hash())

socket = zmq.Context().socket(zmq.ROUTER)
zmq_link.listen(socket, address, None, stall_timeout=60)
decode, encode = msgspec.msgpack.Decoder(ToWorker).decode, msgspec.msgpack.Encoder().encode
prompt_left, tokens, due = {}, itertools.cycle(range(1000, 30011)), 0.0
while True:
    engine, frame = socket.recv_multipart()
    if isinstance(step := decode(frame), Attach):
        socket.send_multipart([engine, encode(info)])
        continue
    prompt_left |= {request.id: len(request.tokens) - request.computed for request in step.new}
    for request_id in prompt_left.keys() & step.counts.keys():
        prompt_left[request_id] -= step.counts[request_id]
        if not prompt_left[request_id]:
            del prompt_left[request_id]
    ids = [request_id for request_id in step.counts if request_id not in prompt_left]
    due = max(due + float(step_seconds), time.monotonic())
    if prompt_left:  # only decoding is paced
        due = time.monotonic()
    elif float(step_seconds):
        time.sleep(max(due - time.monotonic(), 0))
    socket.send_multipart([engine, encode(StepResult(ids, list(itertools.islice(tokens, len(ids)))))])
