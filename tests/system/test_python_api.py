import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from octavo import (
    LLM,
    AsyncLLM,
    EngineUnavailableError,
    RequestOutputKind,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from octavo._llm import PackedRequest
from octavo._local import submit
from tests.support.fork_server import descendants
from tests.support.services import is_gone, wait_until

SEEDED = SamplingParams(seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(model_path=tiny_llama, max_model_len=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def streamer(tiny_llama):
    with AsyncLLM(tiny_llama) as llm:
        yield llm


def test_results_have_vllms_shape(llm, capsys):
    tokens = llm.get_tokenizer().encode("hello")
    params = SamplingParams(n=2, seed=1, logprobs=2, ignore_eos=True)
    text, ids = llm.generate(["hello", {"prompt_token_ids": tokens}], params)
    assert "2/2" in capsys.readouterr().err
    assert (text.prompt, ids.prompt, text.prompt_token_ids, text.finished) == ("hello", None, tokens, True)
    assert text.outputs == ids.outputs
    for index, output in enumerate(text.outputs):
        assert (output.index, len(output.token_ids), output.finish_reason) == (index, 16, "length")
        own = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(own))
        assert {1, 2} <= {logprob.rank for logprob in output.logprobs[0].values()}


def test_chat_takes_one_conversation_or_many(llm):
    conversation = [{"role": "user", "content": "hello"}]
    (one,) = llm.chat(conversation, SEEDED)
    assert (one.prompt, one.prompt_token_ids.count(1)) == ("<s>user: hello\nassistant:", 1)
    assert [result.outputs for result in llm.chat([conversation] * 2, [SEEDED] * 2)] == [one.outputs] * 2


def test_generate_takes_vllms_arguments(llm):
    (plain,) = llm.generate("hello", SEEDED)
    prompts = [TextPrompt(prompt="hello", multi_modal_data=None), TokensPrompt(prompt_token_ids=plain.prompt_token_ids)]
    results = llm.generate(prompts, SEEDED, lora_request=None, priority=0, mm_processor_kwargs=None)
    assert [result.outputs for result in results] == [plain.outputs] * 2
    (bare,) = llm.generate("hello", tokenization_kwargs={"add_special_tokens": False})
    assert bare.prompt_token_ids == llm.get_tokenizer().encode("hello", add_special_tokens=False)
    assert bare.prompt_token_ids != plain.prompt_token_ids
    (cut,) = llm.generate("hello", tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert cut.prompt_token_ids == plain.prompt_token_ids[-2:]
    for name, value in {"lora_request": object(), "tokenization_kwargs": {"padding": True}}.items():
        with pytest.raises(ValueError, match=f"^{name}:"):
            llm.generate("a", **{name: value})


def test_chat_takes_vllms_arguments(llm):
    conversation = [{"role": "user", "content": "a</s>"}]
    (plain,) = llm.chat(conversation, SEEDED)
    (same,) = llm.chat(conversation, SEEDED, chat_template=None, lora_request=None, chat_template_content_format="auto")
    assert same.outputs == plain.outputs
    (own,) = llm.chat(conversation, SEEDED, chat_template="Q: {{ messages[0].content }}</s>")
    assert own.prompt == "Q: a</s></s>"
    assert own.prompt_token_ids.count(llm.get_tokenizer().eos_token_id) == 1  # the user's stays text
    with pytest.raises(ValueError, match=r"^chat_template"):
        llm.chat(conversation, chat_template="{{ broken")


def test_the_loop_runs_on_while_many_prompts_are_checked(llm, monkeypatch):
    prepared = []

    def pack_and_note(request, shared):
        prepared.append(PackedRequest(request, shared))
        return prepared[-1]

    monkeypatch.setattr("octavo._llm.PackedRequest", pack_and_note)

    async def progress():
        return len(prepared)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(llm.generate, ["hello"] * 5000 + [7], SEEDED, use_tqdm=False)
        seen = set()
        while not call.done():
            seen.add(submit(progress()).result())
    assert "(prompt 5000)" in str(call.exception())
    assert seen - {0, 5000}
    assert not any("message" in vars(request) for request in prepared)
    assert prepared[0].params is prepared[-1].params
    assert prepared[0].hidden_tokens is prepared[-1].hidden_tokens


def test_structured_output_and_tools(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.generate("a", params)[0].outputs[0].text in ("yes", "no")
    with pytest.raises(ValueError, match="maximum context length"):  # this template is told of tools in many words
        llm.chat([{"role": "user", "content": "a"}], tools=[{"type": "function", "function": {"name": "f"}}])


def test_a_bad_row_is_named_before_any_runs(llm, monkeypatch):
    monkeypatch.delattr(type(llm._llm), "stream")
    with pytest.raises(ValueError, match=r"maximum context length .* \(prompt 1\)"):
        llm.generate(["a", "a" * 500, "a"], use_tqdm=False)
    with pytest.raises(ValueError, match=r"messages: .* \(prompt 1\)"):
        llm.chat([[{"role": "user", "content": "a"}], [{"content": "a"}]], use_tqdm=False)


def test_output_is_cut_to_the_context(llm):
    (result,) = llm.generate({"prompt_token_ids": [5] * 60}, SEEDED)
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (4, "length")


def test_generate_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("a", SEEDED)

    assert asyncio.run(cell())[0].outputs == llm.generate("a", SEEDED)[0].outputs


def test_bad_input_is_a_clear_error_and_the_model_lives_on(llm, tmp_path):
    for prompts, params in ((["a", {"prompt_token_ids": [-1]}], None), ([7], None), (["a"], [SEEDED] * 2)):
        with pytest.raises(ValueError, match=r"^(prompt|sampling_params):"):
            llm.generate(prompts, params)
    with pytest.raises(ValueError, match="top_p"):
        SamplingParams(top_p=2)
    with pytest.raises(TypeError, match="did you mean max_model_len"):
        LLM("model", max_model_length=5)
    with pytest.raises(StartupError, match="not a folder"):
        LLM(tmp_path / "none")
    changed = SamplingParams()
    changed.stop = None
    assert (changed.stop, changed.seed) == ([], None)
    changed.stop.append("")
    with pytest.raises(ValueError, match="stop"):
        llm.generate("a", changed)
    assert llm.generate([]) == []
    assert llm.generate("a")[0].finished


def test_streaming(llm, streamer):
    async def read(kind):
        params = SamplingParams(seed=1, ignore_eos=True, output_kind=kind)
        return [result.outputs[0] async for result in streamer.generate("a", params, "id")]

    (expected,) = llm.generate("a", SEEDED)[0].outputs
    assert "".join(output.text for output in asyncio.run(read(RequestOutputKind.DELTA))) == expected.text
    assert asyncio.run(read(RequestOutputKind.CUMULATIVE))[-1] == expected
    assert asyncio.run(read(RequestOutputKind.FINAL_ONLY)) == [expected]


def test_abort(streamer):
    async def read_and_abort():
        async for result in streamer.generate("a", SamplingParams(max_tokens=4000, ignore_eos=True), "mine"):
            await streamer.abort("mine")
            last = result
        return last

    last = asyncio.run(read_and_abort())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")


def test_a_dead_engine_is_restarted_under_a_call(llm):
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True)
    expected = llm.generate("a", params)[0].outputs
    (address,) = llm._llm.fleet.replicas
    (engine,) = [child for child in descendants(os.getpid()) if f"--engine-address={address}" in child.cmdline()]
    engine.kill()
    assert llm.generate("a", params)[0].outputs == expected


def test_shutdown_ends_the_processes(tiny_llama):
    before = set(descendants(os.getpid()))
    llm = LLM(tiny_llama)
    children, generate = set(descendants(os.getpid())) - before, llm.generate
    assert len(children) == 2
    llm.shutdown()
    with pytest.raises(EngineUnavailableError):
        generate("a")
    assert all(map(is_gone, children))


def test_a_script_needs_no_main_guard_and_leaves_nothing(tiny_llama, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, psutil\nfrom octavo import LLM\nllm = LLM(sys.argv[1])\nassert llm.generate('a')[0].finished\n"
        "print(*(child.pid for child in psutil.Process().children()))\n"
    )
    result = subprocess.run([sys.executable, script, tiny_llama], capture_output=True, text=True, timeout=120)
    assert (result.returncode, len(result.stdout.split()), "Traceback" in result.stderr) == (0, 2, False), result.stderr
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in result.stdout.split()))


def test_a_script_with_no_seed_gives_the_same_text_each_time(tiny_llama):
    def run():
        with LLM(tiny_llama, max_model_len=64) as llm:
            results = llm.generate(["a", "a"], SamplingParams(ignore_eos=True), use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    first, second = run()
    assert first != second
    assert run() == [first, second]
