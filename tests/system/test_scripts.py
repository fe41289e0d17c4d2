"""What vLLM's scripts use beside `LLM.generate`, imported from the modules where they look for it."""

import asyncio
import dataclasses
import gc
import os
import time

import pytest

from octavo import LLM, AsyncEngineArgs, EngineArgs, EngineUnavailableError, RequestOutputKind, SamplingParams
from octavo.distributed import cleanup_dist_env_and_memory
from octavo.engine.async_llm_engine import AsyncLLMEngine
from octavo.engine.llm_engine import LLMEngine
from octavo.v1.engine.async_llm import AsyncLLM
from octavo.v1.metrics.reader import Counter, Gauge, Histogram
from tests.support.fork_server import descendants
from tests.support.pooling import reference_vector, save_body
from tests.support.services import is_gone

SEEDED = {"seed": 1, "ignore_eos": True}
ENDLESS = SamplingParams(max_tokens=None, n=64, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with LLMEngine.from_engine_args(EngineArgs(tiny_llama, max_model_len=128)) as engine:
        yield engine


def step_to_the_end(engine):
    results = []
    while engine.has_unfinished_requests():
        step = engine.step()
        assert len({result.request_id for result in step}) == len(step) > 0
        results += step
    return results


def test_steps_give_each_requests_results_as_it_asked(engine):
    for kind in RequestOutputKind:
        engine.add_request(kind.name, "a", SamplingParams(**SEEDED, output_kind=kind))
    assert engine.get_num_unfinished_requests() == 3
    results = step_to_the_end(engine)
    cumulative, deltas, (final,) = (
        [result.outputs[0].token_ids for result in results if result.request_id == kind.name]
        for kind in RequestOutputKind
    )
    assert len(final) == 16
    assert cumulative[-1] == [token for delta in deltas for token in delta] == final
    assert sum(result.finished for result in results) == 3
    assert engine.step() == []


def test_a_bad_or_aborted_request_leaves_the_others_alone(engine):
    engine.add_request("kept", "a", SamplingParams(**SEEDED))
    engine.add_request("aborted", "a", ENDLESS)
    with pytest.raises(ValueError, match="maximum context length"):
        engine.add_request("long", "a" * 500, SamplingParams())
    with pytest.raises(ValueError, match="'kept' is that of an unfinished request"):
        engine.add_request("kept", "b", SamplingParams())
    engine.abort_request(["aborted", "unknown"])
    results = step_to_the_end(engine)
    assert {(result.request_id, result.prompt) for result in results} == {("kept", "a")}
    assert len(results[-1].outputs[0].token_ids) == 16
    assert not engine._llm.open_streams


def test_a_results_metrics_follow_its_request(engine):
    wall_clock, start = time.time(), time.monotonic()
    engine.add_request("timed", "a", SamplingParams(**SEEDED, n=2, output_kind=RequestOutputKind.DELTA))
    num_tokens = 0
    for result in step_to_the_end(engine):
        num_tokens += sum(len(output.token_ids) for output in result.outputs)
        stats = result.metrics
        assert stats.num_generation_tokens == num_tokens
        assert start <= stats.queued_ts <= stats.scheduled_ts < stats.first_token_ts <= stats.last_token_ts
    assert num_tokens == 32
    assert stats.first_token_ts < stats.last_token_ts <= time.monotonic()
    assert wall_clock <= stats.arrival_time <= time.time()
    assert dataclasses.asdict(stats)["first_token_latency"] == stats.first_token_ts - stats.queued_ts


def test_get_metrics_counts_in_the_gateway_and_the_engine(engine):
    def read():
        return {(metric.name, metric.labels.get("finished_reason")): metric for metric in engine.get_metrics()}

    before = read()
    engine.add_request("counted", {"prompt_token_ids": [5] * 7}, SamplingParams(**SEEDED))
    step_to_the_end(engine)
    after = read()

    def growth(kind, name, of=lambda metric: metric.value, reason=None):
        assert type(after[name, reason]) is kind
        return of(after[name, reason]) - (of(before[name, reason]) if (name, reason) in before else 0)

    assert growth(Counter, "vllm:generation_tokens") == 16
    assert growth(Counter, "vllm:request_success", reason="length") == 1
    assert growth(Counter, "vllm:prefix_cache_queries") == 7
    assert growth(Gauge, "vllm:cache_config_info") == 0
    assert growth(Histogram, "vllm:request_prefill_time_seconds", of=lambda metric: metric.count) == 1
    assert growth(Histogram, "vllm:request_prompt_tokens", of=lambda metric: metric.sum) == 7
    assert growth(Histogram, "vllm:request_prompt_tokens", of=lambda metric: metric.buckets["5.0"]) == 0
    assert growth(Histogram, "vllm:request_prompt_tokens", of=lambda metric: metric.buckets["10.0"]) == 1
    assert after["vllm:num_requests_running", None].labels["engine"] == "0"


@pytest.mark.exhaustive
def test_a_step_raises_the_failure_of_a_request(tiny_llama):
    engine = LLMEngine(tiny_llama, max_num_seqs=1)
    engine.add_request("cut off", "a", ENDLESS)
    engine.shutdown()
    with pytest.raises(EngineUnavailableError, match="in request 'cut off'"):
        step_to_the_end(engine)
    assert not engine.has_unfinished_requests()


def test_an_async_engine_times_its_streams_and_aborts_several_at_once(tiny_llama):
    async def last_result(engine, request_id, begun):
        async for result in engine.generate(prompt="a", sampling_params=ENDLESS, request_id=request_id):
            begun.add(request_id)
            if len(begun) == 2:
                await engine.abort(["one", "two"])
            last = result
        return last

    async def main():
        with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_llama, enforce_eager=True)) as engine:
            assert isinstance(engine, AsyncLLM)
            begun = set()
            return await asyncio.gather(last_result(engine, "one", begun), last_result(engine, "two", begun))

    for result in asyncio.run(main()):
        assert {output.finish_reason for output in result.outputs} == {"abort"}
        assert result.metrics.num_generation_tokens == sum(len(output.token_ids) for output in result.outputs) > 0


def test_cleaning_up_ends_a_model_that_was_dropped_in_a_cycle(tiny_llama):
    before = set(descendants(os.getpid()))
    llm = LLM(**dataclasses.asdict(EngineArgs(tiny_llama, max_model_len=64)))
    children = set(descendants(os.getpid())) - before
    assert llm.generate("a", SamplingParams(**SEEDED))[0].metrics.num_generation_tokens == 16
    with pytest.raises(ValueError, match="no classifier"):
        llm.classify("a")
    llm.cycle = llm
    gc.disable()
    try:
        del llm
        assert [is_gone(child) for child in children] == [False, False]
        cleanup_dist_env_and_memory()
    finally:
        gc.enable()
    assert all(map(is_gone, children))


@pytest.mark.exhaustive
def test_classify_gives_transformers_probability_for_a_text_alone(tmp_path):
    model = save_body(tmp_path, "BertForSequenceClassification", num_labels=1)
    with LLM.from_engine_args(EngineArgs(tmp_path, runner="pooling", dtype="float32")) as llm:
        texts = ["one", "two and three"]
        for text, result in zip(texts, llm.classify(texts), strict=True):
            assert result.prompt_token_ids == llm.get_tokenizer().encode(text)
            expected = reference_vector(model, result.prompt_token_ids, mode=None).sigmoid()
            assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-5)
