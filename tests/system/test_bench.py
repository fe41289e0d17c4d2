"""`octavo bench`, and how the clients choose among a server's models."""

import io
import json
import math
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
import pytest
from prometheus_client.samples import Sample

from octavo import _flags
from octavo._bench import command, measure, speculation
from octavo._bench.prompts import Source
from octavo._cli import main
from octavo._client import COMPLETIONS, ServerError, Timing
from octavo._settings import BenchSettings
from octavo_runtime.errors import StartupError
from tests.support.pooling import MINILM
from tests.support.servers import Server
from tests.support.services import assert_one_line_error, run_octavo

CHAT_LINE = {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5}}
# What `vllm bench serve --save-result` writes by default in vLLM 0.36, for a model that generates.
VLLM_KEYS = {
    *("date", "endpoint_type", "backend", "label", "model_id", "tokenizer_id", "num_prompts", "request_rate"),
    *("burstiness", "max_concurrency", "duration", "completed", "failed", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "request_goodput", "output_throughput", "total_token_throughput", "latencies"),
    *("queue_times", "max_output_tokens_per_s", "max_concurrent_requests", "rtfx"),
    *(f"{name}_{metric}_ms" for name in ("mean", "median", "std", "p99") for metric in ("ttft", "tpot", "itl")),
}
SMALL = "--num-prompts", 4, "--input-len", 5, "--output-len", 6


def parse(*flags):
    return _flags.from_arguments(BenchSettings, "bench", "", [str(word) for word in flags])


def bench(*flags):
    command.run(parse(*flags))


def results(path):
    return json.loads(path.read_text())["results"]


def texts_in(svg):
    """matplotlib draws a text as paths, after a comment that holds it."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    return {node.text.strip() for node in ElementTree.parse(svg, parser).iter(ElementTree.Comment)}


@pytest.fixture(scope="module")
def two_models(tiny_llama):
    """The embedder is listed first."""
    with Server("serve", MINILM, tiny_llama) as server:
        yield server


@contextmanager
def stand_in_server(reply):
    """It answers every request with these bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_sweep_writes_vllms_keys_and_a_plot_that_names_the_model(tiny, tmp_path, capsys):
    files = "--output-json", tmp_path / "r.json", "--plot", tmp_path / "r.svg", "--result-dir", tmp_path / "new"
    extras = "--save-detailed", "--metric-percentiles", "75,99.9", "--metadata", "gpu=a=b"
    bench("--url", tiny.url, "--max-concurrency", 1, 3, *SMALL, *files, *extras)
    assert capsys.readouterr().out.count("at once") == 2
    for load in results(tmp_path / "r.json"):
        assert load.keys() >= VLLM_KEYS | {"p75_itl_ms", "p99.9_e2el_ms"}
        assert (load["completed"], load["total_output_tokens"], load["output_lens"]) == (4, 24, [6] * 4)
        assert (load["model_id"], load["gpu"], load["errors"]) == ("tiny", "a=b", [""] * 4)
        assert 0 < load["p50_ttft_ms"] <= load["p99_e2el_ms"]
        assert load["mean_itl_ms"] == pytest.approx(1000 * np.mean(np.concatenate(load["itls"])))
        (saved,) = (tmp_path / "new").glob(f"openai-infqps-concurrency{load['max_concurrency']}-tiny-*.json")
        assert json.loads(saved.read_text()) == load
    assert texts_in(tmp_path / "r.svg") >= {"tiny", "3 at once", "Gap between tokens, ms"}


def test_the_figures_of_known_timings():
    steady = Timing(10, 0.4, chunk_times=[0.1, 0.2, 0.3, 0.4], prompt_tokens=7, output_tokens=4)
    stalled = Timing(10.5, 1.5, chunk_times=[0.3, 1.5], prompt_tokens=5, output_tokens=6)  # three tokens a chunk
    timings = [steady, stalled, Timing(10, 0.1, error="refused")]
    objectives = parse("--goodput", "ttft:300", "tpot:200.5").objectives
    result = measure.summary(timings, generates=True, ranks=[100], objectives=objectives)
    expected = {"duration": 2, "failed": 1, "output_throughput": 5, "total_token_throughput": 11, "mean_ttft_ms": 200}
    expected |= {"mean_tpot_ms": 170, "median_itl_ms": 100, "p100_itl_ms": 1200, "mean_e2el_ms": 950}
    expected |= {"max_output_tokens_per_s": 7, "max_concurrent_requests": 2, "request_goodput": 0.5}
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_burstiness_sets_the_spread_of_the_gaps_and_keeps_the_rate(burstiness):
    gaps = np.diff(measure.arrivals(4000, rate=8, burstiness=burstiness))
    assert gaps.mean() == pytest.approx(1 / 8)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.1, abs=1e-9)
    assert measure.arrivals(3, math.inf, burstiness) == [0, 0, 0]
    assert measure.arrivals(1, 8, burstiness) == [0]


def test_a_shared_prefix_is_cached_and_each_load_starts_cold(tiny, tmp_path):
    flags = "--url", tiny.url, *SMALL, "--max-concurrency", 1, 1, "--output-json", tmp_path / "r.json"
    bench(*flags, "--random-prefix-len", 17)
    for load in results(tmp_path / "r.json"):
        assert 3 * 16 <= load["total_cached_tokens"] < load["total_input_tokens"] * 3 / 4


def test_vllms_dataset_of_repeated_prefixes():
    flags = "--prefix-repetition-num-prefixes", 3, "--prefix-repetition-prefix-len", 20, "--random-prefix-len", 0
    source = Source(parse("serve", "--dataset-name", "prefix_repetition", *flags))
    prompts = [body["prompt"].split() for _, body in source.take(12, "m", COMPLETIONS)]
    assert list(Counter(tuple(words[:20]) for words in prompts).values()) == [4, 4, 4]
    assert {len(words) for words in prompts} == {20 + 256}
    assert len({tuple(words) for words in prompts}) == 12


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        (["--model", MINILM], "openai-embeddings"),
        (["--endpoint", "/v1/embeddings", "--input-len", 600], "openai-embeddings"),  # longer than the context
        (["--backend", "vllm-rerank"], "vllm-rerank"),
    ],
)
def test_an_embedder_is_measured_in_texts(two_models, tmp_path, capsys, flags, backend):
    files = "--output-json", tmp_path / "r.json", "--plot", tmp_path / "r.svg"
    bench("--url", two_models.url, *SMALL, "--random-batch-size", 2, "--max-concurrency", 2, *files, *flags)
    (load,) = results(tmp_path / "r.json")
    assert (load["backend"], load["completed"], load["total_input_sequences"]) == (backend, 2, 4)
    assert load["total_input_tokens"] >= 4 * 5
    assert load["input_sequence_throughput"] == pytest.approx(4 / load["duration"])
    assert "texts/s" in capsys.readouterr().out
    assert texts_in(tmp_path / "r.svg") >= {MINILM, "Latency, ms"}


def test_clients_pass_over_a_listed_embedder(two_models, tiny_llama, monkeypatch, capsys):
    bench("--url", two_models.url, *SMALL, "--max-concurrency", 1)
    assert capsys.readouterr().out.startswith(f"{tiny_llama} at {two_models.url}/v1/completions\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/model {MINILM}\n/model\n/etc/a is a message\n"))
    main(["chat", "--url", two_models.url, "--max-tokens", "1"])
    notes = capsys.readouterr().err
    for part in (f"Chatting with {tiny_llama}.", "error: 400", f"\n* {tiny_llama}\n", "[1 token, "):
        assert part in notes
    assert f"  {MINILM}\n" not in notes


@pytest.mark.parametrize("reply", [b"[]", b'{"data": []}', b'{"data": [7]}', b"data: 7\n", b"\xff<html>"])
@pytest.mark.parametrize("flags", [[], ["--model", "m", "--chat"]])
def test_a_reply_that_is_not_the_apis_gets_one_line(reply, flags):
    with stand_in_server(reply) as url, pytest.raises(ServerError):
        bench("--url", url, *flags)


def test_a_plot_compares_this_run_with_files_of_both_kinds(tiny, tmp_path):
    flags = "--url", tiny.url, *SMALL, "--max-concurrency"
    bench(*flags, 1, "--label", "$1 or $2", "--output-json", tmp_path / "ours.json")
    for limit in (2, 3):
        bench(*flags, limit, "--model", "alias", "--result-filename", tmp_path / "theirs.json", "--append-result")
    plot = "--plot", tmp_path / "all.svg", "--compare", tmp_path / "ours.json", tmp_path / "theirs.json"
    earlier = {"tiny, alias", "$1 or $2 (tiny)", "theirs (alias)", "1 at once", "2 at once", "3 at once"}
    bench(*plot, "--plot-only")
    assert texts_in(tmp_path / "all.svg") >= earlier
    bench(*flags, 4, *plot)
    assert texts_in(tmp_path / "all.svg") >= earlier | {"this run (tiny)", "4 at once"}


SAVED = {"model_id": "m", "request_rate": "inf", "max_concurrency": None, "total_token_throughput": 1}


def test_a_plot_tells_files_of_one_name_apart_and_counts_failures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, failed in ("a", 0), ("b", 7):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "r.json").write_text(json.dumps(SAVED | {"median_e2el_ms": 5, "failed": failed}))
    bench("--plot-only", "--plot", "p.svg", "--compare", "a/r.json", "b/r.json")
    notes = {text for text in texts_in(tmp_path / "p.svg") if "r.json" in text}
    assert notes == {"a/r.json", "b/r.json", "b/r.json, all at once: 7 failed"}


@pytest.mark.parametrize(
    "text", ["", "[1]", "{", '{"results": [{"seconds": 1}]}', json.dumps(SAVED | {"p99_itl_ms": "slow"})]
)
def test_a_file_to_compare_is_checked_before_the_measurement(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(StartupError, match=r"bad\.json (is not a file of|has no results)"):
        bench("--compare", tmp_path / "bad.json", "--plot", tmp_path / "p.png")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--compare a.json", "needs --plot"),
        ("--plot-only --plot a.png", "needs --compare"),
        ("--goodput itl:5", "give ttft, tpot or e2el"),
        ("--burstiness 0", "--burstiness 0"),
        ("--burstiness nan", "--burstiness nan"),
        ("--dataset d.json --random-prefix-len 9", "is for synthetic prompts"),
        ("--metadata gpu", "--metadata"),
        ("--random-batch-size 2", "is for embedders"),
        ("--backend openai-audio", "--backend openai-audio"),
        ("--no-oversample", "does not support vLLM's --no-oversample"),
        ("--output-json /absent/r.json", "cannot write"),
        ("--result-dir /dev/null/results", "cannot write"),
    ],
)
def test_mistakes_are_named(tiny, flags, cause):
    with pytest.raises(StartupError, match=cause):
        bench("--url", tiny.url, *flags.split())


def test_bench_refuses_too_few_prompts_for_its_default_sweep(tiny):
    assert_one_line_error(run_octavo("bench", "--url", tiny.url, "--num-prompts", 4), "--max-concurrency of 16")


def test_bench_sends_a_dataset_at_a_rate_and_counts_failures(tiny, tmp_path):
    (dataset := tmp_path / "d.jsonl").write_text(
        "\n".join([json.dumps(CHAT_LINE), '"b"', '{"prompt": "c", "top_p": 9}'])
    )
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
        return [body for _, body in Source(parse("--dataset-path", path, *flags)).take(2, "m", COMPLETIONS)]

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
    load = json.loads((tmp_path / "r.json").read_text())
    assert (load["completed"], load["total_output_tokens"], load["request_rate"]) == (2, 12, "inf")
    assert load.keys() >= VLLM_KEYS


def test_an_engine_that_one_reading_missed_gives_no_figures_for_drafts():
    def reading(**by_engine):
        names = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens")]
        return [Sample(name, {"engine": engine}, value) for engine, value in by_engine.items() for name in names]

    assert speculation.summary(reading(a=5, b=900), reading(a=7, b=901))["spec_decode_num_drafts"] == 3
    assert speculation.summary(reading(a=5), reading(a=7, b=901)) == {}
    assert speculation.summary(reading(a=5, b=1), reading(a=9)) == {}
