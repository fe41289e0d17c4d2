"""`octavo chat` and `octavo run-batch`."""

import asyncio
import json
from functools import partial
from itertools import islice

import pytest

from octavo import _flags
from octavo._batch import command, local
from octavo._batch.lines import Line, read_requests
from octavo._batch.results import open_results
from octavo._bench.prompts import bodies
from octavo._settings import BatchSettings, BenchSettings
from octavo_api.errors import ModelError
from octavo_runtime.errors import StartupError
from tests.support.services import assert_one_line_error, free_port, run_octavo

CHAT = {"messages": [{"role": "user", "content": "h\u00e9\u2028"}], "seed": 1, "max_tokens": 5}


def line(custom_id, body=CHAT, url="/v1/chat/completions"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def test_chat_remembers_the_conversation_and_outlives_a_refusal(smol):
    said = f"My name is Ada. Say only hello.\n{'word ' * 3000}\nSay only bye.\n"
    before = smol.metric("vllm:prefix_cache_hits_total")
    result = run_octavo("chat", "--url", smol.url, input=said)
    assert (result.returncode, result.stderr.count("maximum context length")) == (0, 1)
    assert len(result.stdout.splitlines()) >= 2
    assert smol.metric("vllm:prefix_cache_hits_total") - before >= 32
    assert_one_line_error(run_octavo("chat", "--url", f"http://127.0.0.1:{free_port()}", "-q", "a"), "no usable answer")


def test_a_batch_reports_each_bad_line_and_a_rerun_goes_on(tiny, tiny_llama, tmp_path):
    given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    good = [line("a", url="/chat/completions"), line("b", {"prompt": "a", "stream": True}, "/v1/completions")]
    bad = ["{oops", "[]", line("a"), line("c", url="/v1/moderations"), line("d", CHAT | {"top_p": 7}), line("e", None)]
    given.write_text("\n".join(good + bad))

    def run(summary):
        result = run_octavo("run-batch", "--model", tiny_llama, "-i", given, "-o", output)
        assert result.returncode == 0, result.stderr
        assert summary in result.stderr
        return [json.loads(text) for text in output.read_bytes().splitlines()]

    records = run("2 answered and 6 failed")
    assert [record["custom_id"] for record in records] == ["a", "b", None, None, "a", "c", "d", "e"]
    assert [record["error"] and record["error"]["line"] for record in records] == [None, None, 3, 4, 5, 6, 7, 8]
    assert records[0]["response"]["body"]["choices"] == tiny.post("/v1/chat/completions", CHAT).json()["choices"]
    assert records[6]["response"]["body"]["error"]["param"] == "top_p"
    output.write_bytes(output.read_bytes()[: output.read_bytes().index(b"\n") + 30])  # as a kill would leave it
    again = run("1 answered, 1 skipped as answered before, and 6 failed")
    assert again[0] == records[0]
    assert [record["id"] for record in again] == [record["id"] for record in records]


@pytest.mark.parametrize("error", [ModelError("the logits hold NaN"), KeyError("a bug")])
def test_a_row_that_fails_as_it_runs_gets_a_record_and_the_rest_go_on(tmp_path, monkeypatch, error):
    async def stand_in_handler(body, call):
        if body.seed == 1:
            raise error
        return {}

    (given := tmp_path / "in.jsonl").write_text("\n".join(line(str(seed), CHAT | {"seed": seed}) for seed in range(3)))
    lines = read_requests(str(given))
    monkeypatch.setattr(Line, "route", lines[0].route._replace(handle=stand_in_handler))
    results = open_results(str(tmp_path / "out.jsonl"), lines)
    asyncio.run(command.answer_all(lines, results, partial(local.answer, None, []), at_once=1))
    assert [record["response"]["status_code"] for record in results.records.values()] == [200, 500, 200]


def test_a_rerun_onto_finished_output_skips_everything(tmp_path):
    (given := tmp_path / "in.jsonl").write_text("\n".join(map(line, "abc")))
    lines = read_requests(str(given))
    results = open_results(str(tmp_path / "out.jsonl"), lines)
    for request in lines:
        results.add(request, 200, {})
    result = run_octavo("run-batch", tmp_path / "no model", "-i", given, "-o", tmp_path / "out.jsonl")
    assert result.returncode == 0
    assert "0 answered, 3 skipped" in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([json.loads(line("a"))], indent=2), "is one JSON array"),
        (f"[\n{line('a')},\n{line('b')}\n]", "is one JSON array"),
        (json.dumps(json.loads(line("a")), indent=2), "a JSON object on one line"),
        (f"\n{line('a', url='/v1/moderations')}\n{{oops", "line 2: only POST to"),
        (line("a", {"prompt": "a"}), "line 1: messages"),
    ],
)
def test_a_batch_with_no_valid_line_is_refused_before_the_model_loads(tmp_path, text, cause):
    (given := tmp_path / "in.jsonl").write_text(text)
    settings = BatchSettings(model="/no model", input_file=str(given), output_file=str(tmp_path / "out.jsonl"))
    with pytest.raises(StartupError, match=cause):
        command.run(settings)
    assert list(tmp_path.iterdir()) == [given]


def test_a_batch_whose_every_request_the_model_refuses_fails(tiny_llama, tmp_path):
    (given := tmp_path / "in.jsonl").write_text(line("a", CHAT | {"model": "other"}))
    result = run_octavo("run-batch", tiny_llama, "-i", given, "-o", tmp_path / "out.jsonl")
    assert result.returncode == 1
    assert "every request failed; line 1: " in result.stderr
    assert json.loads((tmp_path / "out.jsonl").read_text())["response"]["status_code"] == 404


def test_a_file_that_is_not_our_output_is_left_alone(tmp_path):
    (given := tmp_path / "in.jsonl").write_text(line("a"))
    assert_one_line_error(run_octavo("run-batch", "m", "-i", given, "-o", given), "another output file")
    assert given.read_text() == line("a")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", " \r\t\r")])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        return [(each.id, each.request, each.problem) for each in read_requests(str(tmp_path / name))]

    lines = [line("a"), line("b")]
    assert read("saved", newline.join(["", *lines, ""]).encode(encoding)) == read("clean", "\n".join(lines).encode())


def test_bench_sweeps_and_writes_json_and_a_plot(tiny, tmp_path):
    files = "--output-json", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    sizes = "--num-prompts", 4, "--input-len", 5, "--output-len", 6
    result = run_octavo("bench", "--url", tiny.url, "--max-concurrency", 1, 3, *sizes, *files)
    assert (result.returncode, result.stdout.count("at once")) == (0, 2), result.stderr
    for load in json.loads((tmp_path / "r.json").read_text())["results"]:
        assert (load["completed"], load["output_tokens"]) == (4, 24)
        assert 0 < load["time_to_first_token_ms"]["p50"] <= load["latency_ms"]["p99"]
    assert "<svg" in (tmp_path / "r.svg").read_text()


def test_bench_refuses_too_few_prompts_for_its_default_sweep(tiny):
    assert_one_line_error(run_octavo("bench", "--url", tiny.url, "--num-prompts", 4), "--max-concurrency of 16")


def test_bench_sends_a_dataset_at_a_rate_and_counts_failures(tiny, tmp_path):
    (dataset := tmp_path / "d.jsonl").write_text("\n".join([line("a"), '"b"', '{"prompt": "c", "top_p": 9}']))
    flags = "bench", "--url", tiny.url, "--dataset", dataset, "--num-prompts", 6, "--request-rate", 50
    assert "2 failed: 400" in run_octavo(*flags).stdout
    dataset.write_text('{"text": "a"}')
    assert_one_line_error(run_octavo(*flags), "line 1", "neither a prompt")


def conversation(*turns):
    return {"id": "x", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


SHAREGPT = [
    conversation(("human", "What is a leaf of a book?"), ("gpt", "a" * 20), ("human", "And then?")),
    conversation(),
    conversation(("human", "far too long " * 400), ("gpt", "a" * 20)),
    conversation(("gpt", "as I was saying before"), ("human", "Please go on with it."), ("gpt", "a" * 28)),
]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(SHAREGPT).encode(),
        json.dumps(SHAREGPT, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(map(json.dumps, SHAREGPT)).encode("utf-16"),
    ],
    ids=["array", "indented", "lines"],
)
def test_sharegpt_gives_first_questions_and_the_lengths_of_their_answers(tmp_path, data):
    (path := tmp_path / "share.json").write_bytes(data)

    def sent(*flags):
        settings = _flags.from_arguments(BenchSettings, "bench", "", ["--dataset-path", str(path), *flags])
        return list(islice(bodies(settings), 2))

    assert [(body["prompt"], body["max_tokens"]) for body in sent()] == [
        ("What is a leaf of a book?", 5),
        ("Please go on with it.", 7),
    ]
    changed = sent("--sharegpt-output-len", "3", "--temperature", "0", "--extra-body", '{"top_k": 2}')
    assert [(body["max_tokens"], body["temperature"], body["top_k"]) for body in changed] == [(3, 0, 2)] * 2


@pytest.mark.parametrize("rate", [["--request-rate", "inf"], []])
def test_bench_takes_vllms_command_line(tiny, tmp_path, rate):
    (dataset := tmp_path / "share.json").write_text(json.dumps(SHAREGPT))
    flags = ["--base-url", tiny.url, "--model", "alias", *rate, "--num-prompts", 2]
    flags += ["--dataset-name", "sharegpt", "--dataset-path", dataset]
    result = run_octavo("bench", "serve", *flags, "--save-result", "--result-filename", tmp_path / "r.json")
    assert result.returncode == 0, result.stderr
    assert "%|" not in result.stderr  # a progress bar
    (load,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (load["completed"], load["output_tokens"]) == (2, 12)
