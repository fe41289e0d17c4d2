"""What a step sends to the device, and when it counts as done."""

import pytest

from octavo_proto.steps import NewRequest, Sampling, Step
from octavo_worker.kernels.sampling_tables import mask_words
from octavo_worker.readouts import sampler
from octavo_worker.step import runner as runner_module
from tests.support import probes
from tests.support.guided import WORDS, Run, masks_in_time


class LateEvent:
    """A stand-in for a CUDA event, which the test ends."""

    has_happened = False

    def __init__(self, device):
        pass

    def is_done(self):
        return self.has_happened


@pytest.fixture(scope="module")
def worker(tiny_llama):
    return probes.load(tiny_llama, max_num_seqs=8, max_model_len=512)


def test_a_step_that_samples_nothing_is_not_done_before_the_device_is(worker, monkeypatch):
    monkeypatch.setattr(runner_module, "Event", LateEvent)
    runner, _ = worker
    runner.reset()
    request = NewRequest(id=0, tokens=[1] * 9, prompt_length=9, computed=0, blocks=[[0]], sampling=Sampling())
    pending = runner.launch(Step(new=[request], counts={0: 4}))
    assert not pending.readers
    assert not pending.is_ready()
    monkeypatch.setattr(LateEvent, "has_happened", True)
    assert pending.is_ready()


def test_the_masks_of_a_step_go_up_in_one_copy(worker, tiny_llama, monkeypatch):
    run = Run(worker, tiny_llama)
    for request_id in range(5):
        run.add(request_id, 3, WORDS)
    shapes = []

    def upload(target, values, upload=sampler.upload):
        shapes.append(target.shape)
        return upload(target, values)

    monkeypatch.setattr(sampler, "upload", upload)
    with masks_in_time():
        run.finish()
    words = mask_words(worker[1].vocab_size)
    assert [shape[0] for shape in shapes if shape[-1] >= words and len(shape) == 2] == [5, 5, 5]
