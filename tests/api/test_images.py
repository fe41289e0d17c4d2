"""Images and adapters over HTTP, on two real replicas of a small random Qwen3-VL."""

import base64
import itertools
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import pictures
from tests.support.adapters import save_adapter
from tests.support.pictures import asking, data_url, file_of, noise
from tests.support.servers import Server, events

FIELDS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": True}
PICTURE = noise(150, 140)
ADAPTERS = ["a", "b", "c"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    model = pictures.save_vision_model(folder, "qwen3_vl")
    for seed, name in enumerate(ADAPTERS):
        save_adapter(model, folder / name, seed=seed, target_modules=["q_proj", "down_proj"])
    flags = ["--allowed-media-domains", "127.0.0.1", "--limit-mm-per-prompt.image", 3, "--mm-processor-cache-gb", 0]
    flags += ["--enable-lora", "--max-loras", 2, "--lora-modules", f"a={folder}/a", f"b={folder}/b"]
    flags += [f'{{"name": "c", "path": "{folder}/c"}}', "--served-model-name", "base"]
    with Server("serve", folder, "-dp", 2, "--kv-cache-memory-bytes", "16M", "--cpu-threads", 1, *flags) as server:
        server.wait_for_replicas(2)
        yield server


class _Host(BaseHTTPRequestHandler):
    def do_GET(self):
        port = self.server.server_port
        targets = {"/moved": "/picture", "/loop": "/loop", "/away": f"http://localhost:{port}/picture"}
        self.server.paths.append(self.path)
        self.send_response(302 if self.path in targets else 404 if self.path == "/missing" else 200)
        self.send_header("location", targets.get(self.path, ""))
        self.end_headers()
        try:
            for piece in itertools.repeat(bytes(1 << 20)) if self.path == "/endless" else [file_of(PICTURE)]:
                self.wfile.write(piece)
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Host) as host:
        host.paths = []
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


def chat(server, messages, **fields):
    reply = server.post("/v1/chat/completions", {"messages": messages} | FIELDS | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def answer(server, messages, **fields):
    return chat(server, messages, **fields)["choices"][0]["logprobs"]


def refusal(server, messages, **fields):
    reply = server.post("/v1/chat/completions", {"messages": messages} | FIELDS | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_repeated_image_hits_the_cache_and_another_of_its_size_does_not(server):
    def ask(seed):
        reply = chat(server, asking(noise(160, 160, seed), "what is it"))
        time.sleep(0.2)  # until the gateway has heard what is cached where
        return reply

    first, again, other = ask(1), ask(1), ask(2)
    assert cached(again) >= 32
    assert cached(first) == cached(other) == 0
    assert again["choices"] == first["choices"] != other["choices"]


def test_a_salt_changes_no_token(server):
    fields = {"messages": asking(PICTURE), "guided_regex": "[a-z]{3}"}
    assert answer(server, **fields, cache_salt="s") == answer(server, **fields)


def test_all_dialects_see_the_same_picture(server):
    expected = chat(server, asking("look", PICTURE))
    text = expected["choices"][0]["message"]["content"]
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file_of(PICTURE)).decode()}
    turn = {"role": "user", "content": [{"type": "text", "text": "look"}, {"type": "image", "source": source}]}
    message = server.post("/v1/messages", {"messages": [turn], "max_tokens": 6, "temperature": 0, "ignore_eos": True})
    assert message.json()["content"][0]["text"] == text
    parts = [{"type": "input_text", "text": "look"}, {"type": "input_image", "image_url": data_url(PICTURE)}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 6, "temperature": 0, "ignore_eos": True}
    assert server.post("/v1/responses", body).json()["output"][0]["content"][0]["text"] == text
    count = expected["usage"]["prompt_tokens"]
    assert server.post("/v1/messages/count_tokens", {"messages": [turn]}).json()["input_tokens"] == count
    assert server.post("/tokenize", {"messages": asking("look", PICTURE)}).json()["count"] == count


def test_a_tools_result_may_be_an_image_though_the_template_has_no_place_for_one(server):
    result = asking(PICTURE)[0] | {"role": "tool", "tool_call_id": "1"}
    tokens = chat(server, [*asking("look"), result])["prompt_token_ids"]
    assert tokens.count(pictures.IMAGE_TOKEN) == 20


def test_a_user_who_spells_the_placeholder_writes_text(server):
    tokens = chat(server, asking("<|image_pad|>", PICTURE, "<|image_pad|>"))["prompt_token_ids"]
    assert tokens.count(pictures.IMAGE_TOKEN) == 20


def test_urls_are_fetched_only_from_allowed_hosts(server, host):
    expected = answer(server, asking(PICTURE))
    assert answer(server, asking((f"{host.url}/moved",))) == expected
    host.paths.clear()
    assert "localhost, which is not one of --allowed-media-domains" in refusal(server, asking((f"{host.url}/away",)))
    assert host.paths == ["/away"]
    for path, words in {"loop": "redirects more than", "missing": "status was 404", "endless": "bytes"}.items():
        assert words in refusal(server, asking((f"{host.url}/{path}",)))


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + file_of(PICTURE)[24:29]
    return file_of(PICTURE)[:12] + header + struct.pack(">I", zlib.crc32(header)) + file_of(PICTURE)[33:]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([PICTURE, b"not a picture"], "image 2 is not a file of a format"),
        ([file_of(PICTURE, "TIFF")], "JPEG, PNG, WEBP"),
        ([file_of(PICTURE, "JPEG")[:2000]], "damaged or cut off"),
        ([png_that_claims(9000, 9000)], "9000 x 9000 pixels"),
        ([png_that_claims(90000, 90000)], "pixels"),
        ([noise(900, 2)], "aspect ratio"),
        ([("data:image/png;base64,é",)], "not valid base64"),
        ([("data:,",)], "data:image/png;base64"),
        ([("file:///picture.png",)], "reads no local file"),
        ([("picture.png",)], "reads no local file"),
        ([("http://[",)], "image 1 cannot be used"),
        ([PICTURE] * 4, "4 images, and the most is 3 (--limit-mm-per-prompt)"),
    ],
)
def test_a_bad_image_is_named(server, parts, words):
    assert words in refusal(server, asking(*parts))


def test_what_would_change_an_images_tokens_is_refused(server):
    assert "cannot be truncated" in refusal(server, asking(PICTURE), truncate_prompt_tokens=9)
    assert "--mm-processor-kwargs" in refusal(server, asking(PICTURE), mm_processor_kwargs={"max_pixels": 9})
    assert "needs a URL" in refusal(server, [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}])


def test_each_choice_counts_the_images_bytes(server):
    padded = file_of(PICTURE).ljust(1 << 20)
    assert "with 1048576 bytes of images the most is 512" in refusal(server, asking(padded), n=513)


def test_adapters_are_models_with_caches_of_their_own(server):
    cards = server.client.models.list().data
    assert [(card.id, card.parent) for card in cards] == [("base", None), *((name, "base") for name in ADAPTERS)]
    messages = asking("a question that is longer than one block of tokens")
    replies = [chat(server, messages, model=card.id) for card in cards]
    assert [(reply["model"], cached(reply)) for reply in replies] == [(card.id, 0) for card in cards]
    assert len({str(reply["choices"]) for reply in replies}) == 4
    time.sleep(0.2)
    assert cached(chat(server, messages, model="b")) >= 32
    mistyped = server.post("/v1/completions", {"prompt": "a", "model": "d"})
    assert mistyped.status_code == 404
    assert "this is 'base', with the adapters 'a', 'b', 'c'" in mistyped.text
    assert "--enable-trainer-routes" in server.post("/v1/load_lora_adapter", {}).text


def test_more_adapters_and_images_than_fit_give_what_each_gives_alone(server):
    def ask(number):
        model = ["base", *ADAPTERS][number % 4]
        parts = [noise(90, 70, seed=number % 5)] if number % 3 else []
        return answer(server, asking(*parts, f"number {number}"), model=model, max_tokens=20)

    with ThreadPoolExecutor(24) as pool:
        together = list(pool.map(ask, range(24)))
    assert together == [ask(number) for number in range(24)]
    server.wait_until_idle()


def test_a_stream_with_an_image_and_an_adapter_survives_its_worker(server):
    def queries():
        return [server.metric("vllm:prefix_cache_queries_total", engine=str(index)) or 0 for index in range(2)]

    body = FIELDS | {"messages": asking(PICTURE, "go on"), "model": "b", "max_tokens": 600}
    body |= {"temperature": 1, "seed": 3, "logprobs": False}
    undisturbed = server.post("/v1/chat/completions", body).json()["choices"][0]["token_ids"]
    before = queries()
    workers = [server.child("worker", index) for index in range(2)]
    chunks = filter(None, events(server.post("/v1/chat/completions", body | {"stream": True}, stream=True)))
    opening = [next(chunks), next(chunks)]
    for worker in workers:  # so that the stream cannot end while its replica is looked for
        worker.suspend()
    try:
        (serving,) = (index for index, count in enumerate(queries()) if count > before[index])
    finally:
        for worker in workers:
            worker.resume()
    workers[serving].kill()
    choices = [chunk["choices"][0] for chunk in itertools.chain(opening, chunks)]
    assert server.metric("octavo_requests_moved_total", reason="crash") == 1
    tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
    assert tokens == undisturbed
