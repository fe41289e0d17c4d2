"""Where `run-batch` reads, writes and sends its requests: URLs, compressed files, pipes and running servers."""

import asyncio
import bz2
import gzip
import json
import lzma
import os
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as StandInServer

from octavo._batch import command, remote
from octavo._batch.lines import read_requests
from octavo._batch.results import open_results
from octavo._settings import RemoteBatchSettings
from octavo_api.http.bodies import MAX_BODY_BYTES
from octavo_runtime.errors import StartupError
from tests.support.servers import Server
from tests.support.services import Service, assert_one_line_error, free_port, run_octavo, wait_until


def body(seed):
    return {"prompt": "a", "seed": seed, "max_tokens": 40 - seed % 32, "ignore_eos": True}


def batch(count):
    lines = ({"custom_id": str(seed), "url": "/v1/completions", "body": body(seed)} for seed in range(count))
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def records_in(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def given(tmp_path):
    (path := tmp_path / "in[1].jsonl").write_bytes(batch(3))
    return path


@pytest.fixture
def site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_and_remote_files_give_the_same_lines(given, site, tmp_path, suffix, library):
    first, rest = given.read_bytes().split(b"\n", 1)
    (packed := tmp_path / f"in.{suffix}").write_bytes(library.compress(first + b"\n") + library.compress(rest))
    expected = read_requests(str(given))
    assert [line.problem for line in expected] == [None] * 3
    assert read_requests(str(packed)) == read_requests(f"{site}/{packed.name}?signature=a.b") == expected
    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(StartupError, match=r"cannot read .* ended before"):
        read_requests(str(packed))


def test_an_archive_is_read_only_by_the_name_of_a_file_in_it(given, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "all.zip", "w") as archive:
        archive.writestr("first.jsonl", batch(1))
        archive.writestr("second.jsonl", batch(3))
    with pytest.raises(StartupError, match="is an archive"):
        read_requests(str(path))
    assert read_requests(f"zip://second.jsonl::{path}") == read_requests(str(given))


def test_an_input_that_cannot_be_read_is_named_without_its_secrets(site, tmp_path):
    with pytest.raises(StartupError) as raised:
        read_requests(f"{site.replace('//', '//me:hush@')}/absent.jsonl?signature=hush")
    assert str(raised.value) == f"cannot read {site.replace('//', '//me@')}/absent.jsonl: No such file or directory"
    with pytest.raises(StartupError, match="Protocol not known"):
        read_requests("nowhere://in.jsonl")
    (tmp_path / "rows").write_bytes(b"PAR1\x15\x04")
    with pytest.raises(StartupError, match="is Parquet"):
        read_requests(str(tmp_path / "rows"))


def test_a_running_server_answers_from_pipe_to_pipe_in_order(tiny):
    stops = {
        "custom_id": "stops",
        "url": "completions",
        "body": body(0) | {"allowed_token_ids": [5], "stop_token_ids": [5]},
    }
    refused = {"custom_id": "refused", "url": "completions", "body": body(0) | {"top_p": 7}}
    text = batch(20).decode() + "\n".join([json.dumps(stops), json.dumps(refused), "{oops"])
    result = run_octavo("run-batch", "--url", tiny.url, "-i", "-", "-o", "/dev/stdout", input=text)
    records = records_in(result.stdout)
    assert [record["custom_id"] for record in records] == [*map(str, range(20)), "stops", "refused", None]
    expected = [tiny.complete(**body(seed)) for seed in range(20)]
    assert [record["response"]["body"]["choices"] for record in records[:20]] == [each["choices"] for each in expected]
    assert records[-2]["response"]["body"]["error"]["param"] == "top_p"
    prompt_tokens = 21 * expected[0]["usage"]["prompt_tokens"]
    assert result.stderr.splitlines() == [
        "21 answered and 2 failed, in /dev/stdout",
        f"{prompt_tokens} prompt tokens and {sum(range(21, 41)) + 1} completion tokens; "
        "20 of 21 replies were cut off by max_tokens or the context",
    ]


def test_a_line_at_the_limit_of_a_body_is_answered_and_one_beyond_it_is_refused(tiny, tmp_path):
    sizes = {"fits": MAX_BODY_BYTES // 2 - 100, "beyond": MAX_BODY_BYTES // 2}
    lines = (
        {"custom_id": name, "url": "completions", "body": body(0) | {"user": "é" * size}}
        for name, size in sizes.items()
    )
    (tmp_path / "in").write_text("\n".join(json.dumps(line, ensure_ascii=False) for line in lines))
    files = {"input_file": str(tmp_path / "in"), "output_file": str(tmp_path / "out")}
    command.run(RemoteBatchSettings(url=tiny.url, retry_timeout=0, **files))
    assert [record["response"]["status_code"] for record in records_in((tmp_path / "out").read_text())] == [200, 413]


def test_a_server_that_stays_down_ends_the_run(given, tmp_path):
    flags = f"--url=http://127.0.0.1:{free_port()}", "--retry-timeout", 0, "--log-level", "error"
    result = run_octavo("run-batch", *flags, "-i", given, "-o", tmp_path / "out")
    assert_one_line_error(result, "no answer from", "run the same command again")
    assert (tmp_path / "out").read_text() == ""


def test_standard_output_that_is_a_file_is_added_to(given, capfd):
    print("earlier", flush=True)
    (line, *_) = read_requests(str(given))
    results = open_results("/dev/stdout", [line])
    results.add(line, 200, {})
    results.finish()
    earlier, record = capfd.readouterr().out.splitlines()
    assert (earlier, json.loads(record)["custom_id"]) == ("earlier", "0")


@pytest.mark.parametrize("name", ["out.jsonl.gz", "s3://bucket/out.jsonl"])
def test_an_output_is_plain_and_local(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match="pipe from -o -"):
        open_results(name, [])


def feed_stand_in(handler, count, folder, monkeypatch, **flags):
    monkeypatch.setattr(remote, "_PAUSE_SECONDS", 0.01)
    (folder / "in").write_bytes(batch(count))

    async def main():
        app = web.Application()
        app.router.add_post("/v1/completions", handler)
        async with StandInServer(app, host="127.0.0.1") as server:
            files = {"input_file": str(folder / "in"), "output_file": str(folder / "out")}
            await asyncio.to_thread(command.run, RemoteBatchSettings(url=str(server.make_url("")), **files, **flags))

    asyncio.run(main())
    return records_in((folder / "out").read_text())


@pytest.mark.parametrize("room", [3, 100])
def test_the_requests_in_flight_follow_the_room_in_a_stand_in_server(tmp_path, monkeypatch, room):
    seen = Counter()

    async def handler(request):
        if seen["held"] == room:
            seen["refused"] += 1
            return web.Response(status=429)
        seen["held"] += 1
        seen["most"] = max(seen["most"], seen["held"])
        await asyncio.sleep(room / 500)
        seen["held"] -= 1
        return web.json_response({})

    records = feed_stand_in(handler, 500, tmp_path, monkeypatch)
    assert [record["error"] for record in records] == [None] * 500
    assert seen["most"] == room
    assert 0 < seen["refused"] < 250


def test_what_a_stand_in_proxy_answers(tmp_path, monkeypatch):
    tries = Counter()

    async def handler(request):
        sent = await request.json()
        assert (sent["model"], request.headers["authorization"]) == ("other", "Bearer key")
        tries[sent["seed"]] += 1
        if tries[sent["seed"]] > 1:
            return web.json_response({"usage": {"completion_tokens": None}})
        if sent["seed"] == 0:
            request.transport.close()
        return web.Response(status=[200, 502, 503, 504][sent["seed"]], text="<html>Too slow</html>")

    records = feed_stand_in(handler, 4, tmp_path, monkeypatch, model_name="other", api_key="key")
    assert [record["response"]["status_code"] for record in records] == [200, 200, 200, 504]
    assert "Too slow" in records[3]["error"]["message"]


@pytest.mark.exhaustive
def test_a_batch_outlives_a_full_queue_and_a_killed_gateway(tiny, tiny_llama, tmp_path):
    (given := tmp_path / "in").write_bytes(batch(400))
    output = tmp_path / "out"
    flags = "--max-num-seqs", 4, "--max-num-queued-reqs", 6, "--speculative-config", "none", "--api-key", "key"
    with Server("serve", tiny_llama, *flags) as server:
        arguments = "run-batch", "--url", server.url, "-i", given, "-o", output
        assert_one_line_error(run_octavo(*arguments, env=os.environ | {"VLLM_API_KEY": "key"}), "refuses the key")
        with Service(*arguments, "--api-key", "key") as run:
            wait_until(lambda: output.read_text().count("\n") > 50)
            assert "429" in server.log()
            server.children("api")[0].kill()
            assert run.process.wait(200) == 0, run.log()
            assert "trying again" in run.log()
    answers = [record["response"]["body"]["choices"] for record in records_in(output.read_text())]
    assert answers == [tiny.complete(**body(seed))["choices"] for seed in range(400)]


@pytest.mark.exhaustive
def test_a_model_of_its_own_writes_only_records_to_a_pipe(tiny_llama, given):
    result = run_octavo("run-batch", tiny_llama, "-i", given, "-o", "/dev/stdout")
    assert [record["custom_id"] for record in records_in(result.stdout)] == ["0", "1", "2"], result.stderr
