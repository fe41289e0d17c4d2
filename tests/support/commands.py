"""Commands for a worker in this process, and other weights for it. Ranks can run the jobs here too."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from octavo_proto.steps import AdapterSource, CheckAdapter, Command, Sleep, StageWeights, SwapWeights, WakeUp
from octavo_runtime.adapters import AdapterFiles
from octavo_runtime.settings import ModelSource
from tests.support import probes

WAKE_ALL = WakeUp(["weights", "kv_cache"])
PROMPT = [3 + index * 7 % 29 for index in range(20)]
_STRUCTURE = ("weight_shape", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


def attempt(executor, action):
    return executor.end(executor.submit(Command(1, action)).result(timeout=240))


def carry_out(executor, *actions):
    """The last one's answer."""
    for action in actions:
        done = attempt(executor, action)
        assert not done.error, done.error
    return done


def stage(folder):
    return StageWeights(str(folder), revision="")


def check_of(folder):
    digest = AdapterFiles.open(str(folder), ModelSource(model="unused")).digest()
    return CheckAdapter(AdapterSource(digest=digest, source=str(folder), revision=""))


def bits(executor, prompt=PROMPT, new_tokens=2, **request):
    return probes.trace((executor.runner, executor.info), prompt, new_tokens, **request)


def _rolled(name, tensor):
    is_plain_order = name.endswith("g_idx") and tensor.equal(tensor.sort().values)
    if name.endswith(_STRUCTURE) or is_plain_order:
        return tensor
    rolled = tensor.flatten().view(torch.uint8).roll(tensor.itemsize)
    return rolled.view(tensor.dtype).view(tensor.shape)


def retrained(model, folder):
    """A copy in which the values of each tensor have moved on by one place, which suits any quantized format."""
    shutil.copytree(model, folder)
    for path in Path(folder).glob("model*.safetensors"):
        save_file({name: _rolled(name, tensor) for name, tensor in load_file(path).items()}, path)
    return folder


def swap_and_sleep(model, other, flags=None, **request):
    """Asserts that a worker which moves from `model` to `other` equals one that starts there, also after a sleep."""
    running, fresh = (probes.load_executor(folder, **flags or {}) for folder in (model, other))
    old, new = bits(running, **request), bits(fresh, **request)
    assert old != new
    assert carry_out(running, stage(other)).weights_hash == fresh.info.weights_hash != running.info.weights_hash
    assert bits(running, **request) == old
    assert carry_out(running, SwapWeights()).worker.weights_hash == fresh.info.weights_hash
    assert bits(running, **request) == new
    for level in (1, 2):
        assert carry_out(running, Sleep(level), WAKE_ALL).worker.asleep == []
        assert bits(running, **request) == new
    return new


def with_one_rank_refusing(model, other):
    """Rank 1 is told of a folder that it lacks, as a node may."""
    executor = probes.load_executor(model)
    old = bits(executor)
    folder = f"{other}-missing" if torch.distributed.get_rank() else other
    errors = [attempt(executor, action).error for action in (stage(folder), SwapWeights())]
    assert bits(executor) == old
    return errors
