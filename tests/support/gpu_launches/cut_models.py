"""Whole models at their real widths. They take minutes for each chip, so the group "all" leaves them out."""

from functools import partial

from benchmarks.gpu_check.cut_models import CUT_MODELS
from octavo_proto.steps import Sampling
from tests.support.in_process import generate


def serve(worker, name):
    loaded = worker.load(name, max_model_len=9000)
    worker.is_serving = True
    for requests, length in [(1, 17), (33, 3), (5, 333), (1, 8191)]:
        generate(loaded, [([1] * length, 2, Sampling())] * requests)
    worker.is_serving = False


SETS = {name: partial(serve, name=name) for name in CUT_MODELS}
