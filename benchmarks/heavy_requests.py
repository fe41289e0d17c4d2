"""The requests that cost a server most, as the bytes for each connection. `share` is 1 at the limit that applies."""

import json
import math
import random

from PIL import Image

from benchmarks.common import token_ids
from octavo_runtime.images import MAX_PIXELS, MAX_SCANNED_PIXELS, MAX_SIDE
from tests.support import pictures

CHAT = "/v1/chat/completions"
SLOW_GRAMMAR = "start: e\ne: e e | /[a-zA-Z ]/"
HEAVY = {}  # by name
WITH_IMAGES = {}  # the requests for a model that takes images
# These come from a tenant of their own.
WITH_TILES = {}  # for a model that shrinks an image of any shape, so that decoding is the cost
WITH_SLOW_TEMPLATE = {}
HEAVY_KEY = "heavy"


class Unread(bytes):
    """A request whose client never reads the reply."""


def _listed_in(loads):
    return lambda function: loads.setdefault(function.__name__, function)


heavy = _listed_in(HEAVY)
with_images = _listed_in(WITH_IMAGES)
with_tiles = _listed_in(WITH_TILES)
with_slow_template = _listed_in(WITH_SLOW_TEMPLATE)


def post(body, path="/v1/completions"):
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    headers = f"connection: close\r\nx-api-key: {HEAVY_KEY}\r\ncontent-length: {len(data)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data


def part(count, share):
    return max(int(count * share), 1)


def ids(count):
    return token_ids(random.Random(count), count)


def echoed(n, **fields):
    return post({"prompt": " word" * 1000, "n": n, "echo": True, "logprobs": 20, "max_tokens": 1} | fields)


def chat(**fields):
    return post({"messages": [{"role": "user", "content": "a"}], "max_tokens": 16} | fields, CHAT)


def constrained(**fields):
    return post({"prompt": "a", "max_tokens": 100} | fields)


def schema(num_properties, description=""):
    about = {"description": description} if description else {}
    properties = {f"p{index}": {"type": "string"} | about for index in range(num_properties)}
    return {"type": "object", "properties": properties}


def tools(count, parameters):
    return [{"function": {"name": f"f{index}", "parameters": parameters}} for index in range(count)]


def bad_words(count):
    """Each takes 16 tokens in its two spellings."""
    return [f"a{index:07}" for index in range(count)]


def long_outputs(n, **fields):
    return post({"prompt": "a", "n": n, "max_tokens": 1500, "ignore_eos": True} | fields)


# Replies


@heavy
def echo_with_n_1024(share):
    return [echoed(part(1024, share))]


@heavy
def echo_with_8m_logprobs(share):
    return [echoed(part(398, share))]


@heavy
def echo_streamed(share):
    return [echoed(part(398, share), stream=True)]


@heavy
def echo_never_read(share):
    return [Unread(echoed(part(398, share), stream=stream)) for stream in (False, True)]


@heavy
def echo_on_50_connections(share):
    return [echoed(part(398, share))] * 50


@heavy
def outputs_with_8m_logprobs(share):
    return [long_outputs(part(256, share), logprobs=20)]


@heavy
def scoring_2m_tokens(share):
    return [post({"prompt": [ids(2000)] * part(1000, share), "echo": True, "logprobs": 1, "max_tokens": 0})]


# Bodies


@heavy
def lists_31_mb(share):
    return [post(b'{"prompt":[' + b"[1]," * part(7_750_000, share) + b"[1]]}")]


@heavy
def logit_bias_29_mb(share):
    return [post({"prompt": "a", "logit_bias": dict.fromkeys(range(part(2_500_000, share)), 1)})]


@heavy
def lists_at_the_limit(share):
    return [post({"prompt": [[1]] * part(230_000, share)})]


@heavy
def keys_at_the_limit(share):
    return [post({"prompt": "a", "metadata": {"all": dict.fromkeys(range(part(230_000, share)), 1)}})]


@heavy
def ids_on_16_connections(share):
    return [post({"prompt": ids(part(2_090_000, share))})] * 16


@heavy
def escapes_32_mb(share):
    return [post({"prompt": 'é\n"' * part(5_500_000, share)})]


@heavy
def schema_in_a_32_mb_string(share):
    return [post({"prompt": "a", "guided_json": '{"enum":[' + "[1]," * part(8_000_000, share) + "1]}"})]


# Connections


@heavy
def header_without_end(share):
    return [b"GET /health HTTP/1.1\r\nx: " + b"a" * part(59_000_000, share)]


@heavy
def unfinished_heads(share):
    return [b"GET /health HTTP/1.1\r\n" + b"x: y\r\n" * 10_000] * part(500, share)


@heavy
def pipelined_requests(share):
    return [b"GET /livez HTTP/1.1\r\n\r\n" * part(100_000, share)] * 50


@heavy
def one_byte_chunks(share):
    head = b"POST /tokenize HTTP/1.1\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    return [head + b"1\r\n \r\n" * part(200_000, share) + b"0\r\n\r\n"] * 20


@heavy
def small_requests_at_once(share):
    return [post({"prompt": "a", "max_tokens": 1})] * part(900, share)


@heavy
def scrapes_at_once(share):
    return [b"GET /metrics HTTP/1.1\r\nconnection: close\r\n\r\n"] * part(500, share)


# Choices


@heavy
def n_256(share):
    return [long_outputs(part(256, share))]


@heavy
def n_1024(share):
    return [long_outputs(part(1024, share), stream=True)]


@heavy
def n_1024_on_200_connections(share):
    return [long_outputs(1024)] * part(200, share)


@heavy
def n_1024_with_30k_allowed_ids(share):
    return [long_outputs(1024, max_tokens=4, allowed_token_ids=list(range(part(30_000, share))))]


@heavy
def n_1024_with_long_stop_strings(share):
    stops = [" word" * 400 + f"{index:03}" + " word" * 400 for index in range(part(256, share))]
    return [long_outputs(1024, stop=stops, allowed_token_ids=[2229], stream=True)]


@heavy
def n_1024_after_30k_special_tokens(share):
    return [post({"prompt": [1] * part(30_000, share), "n": 1024, "max_tokens": 1})]


@heavy
def n_1024_with_bad_words(share):
    return [long_outputs(1024, bad_words=bad_words(part(1024, share)), logit_bias=dict.fromkeys(range(1024), 1))]


@heavy
def prompts_16k_with_long_fields(share):
    fields = {"bad_words": bad_words(100), "allowed_token_ids": list(range(4000)), "stop": bad_words(256)}
    return [post({"prompt": ["a"] * part(16384, share), "max_tokens": 1} | fields)]


@heavy
def prompts_16k(share):
    return [post({"prompt": ["a"] * part(16384, share), "max_tokens": 1, "stream": True})]


# Grammars


@heavy
def slow_grammar(share):
    return [constrained(guided_grammar=SLOW_GRAMMAR, max_tokens=part(100, share))]


@heavy
def slow_grammar_with_n_200(share):
    return [constrained(guided_grammar=SLOW_GRAMMAR, n=part(200, share))]


@heavy
def slow_grammars_48(share):
    grammars = [f"start: e{index}\ne{index}: e{index} e{index} | /[a-zA-Z ]/" for index in range(part(48, share))]
    return [constrained(guided_grammar=grammar) for grammar in grammars]


@heavy
def prescribed_text_with_n_200(share):
    return [constrained(guided_regex="(ab ){50000}", n=part(200, share))]


@heavy
def large_grammars_40(share):
    return [constrained(guided_grammar=f'start: "{index}" ' + '"ab" ' * 50_000) for index in range(part(40, share))]


@heavy
def chain_of_45k_rules(share):
    count = part(45_000, share)
    rules = [f'r{index}: r{index + 1} "a"' for index in range(count)]
    return [constrained(guided_grammar="\n".join(["start: r0", *rules, f'r{count}: "a"']))]


@heavy
def schema_1_mb(share):
    return [constrained(guided_json=schema(part(30_000, share)))]


@heavy
def choice_of_70k(share):
    return [constrained(guided_choice=[f"c{index}" for index in range(part(70_000, share))])]


@heavy
def gbnf_1k_rules(share):
    count = part(1022, share)
    rules = [f'r{index} ::= "{"a" * 90}" r{index + 1} | "b"' for index in range(count)]
    return [constrained(guided_grammar="\n".join(["root ::= r0", *rules, f'r{count} ::= "c"']))]


@heavy
def forced_call_among_2k_tools(share):
    return [chat(tools=tools(part(2048, share), schema(10)), tool_choice="required")]


# Text


@heavy
def messages_16k(share):
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": [1, 2]}'}}
    pair = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done " * 100}]
    return [post({"messages": pair * part(8192, share)}, CHAT)] * 4


@heavy
def tools_2k(share):
    return [chat(tools=tools(part(2048, share), schema(20, description="what it is")))] * 4


def namespace(name, num_members):
    members = [{"type": "function", "name": f"f{index}"} for index in range(num_members)]
    return post({"input": "a", "tools": [{"type": "namespace", "name": name, "tools": members}]}, "/v1/responses")


@heavy
def namespace_of_10k_members(share):
    return [namespace("n" * part(100_000, share), part(10_000, share))] * 4


@heavy
def namespace_at_the_limit(share):
    return [namespace("n" * 249, part(2048, share))] * 4


def conversation(num_messages):
    return chat(messages=[{"role": ("user", "assistant")[index % 2], "content": "a"} for index in range(num_messages)])


@with_slow_template
def quadratic_chats_of_2k_messages(share):
    return [conversation(part(2000, share))] * 4


@with_slow_template
def quadratic_chats_at_the_limit(share):
    return [conversation(part(16384, share))] * 4


@with_slow_template
def quadratic_chats_on_200_connections(share):
    """Each is the longest that is still rendered among the short chats."""
    return [conversation(256)] * part(200, share)


@heavy
def parts_of_one_message(share):
    return [chat(messages=[{"role": "user", "content": [{"type": "text", "text": "a"}] * part(75_000, share)}])] * 4


@heavy
def template_variables(share):
    return [chat(chat_template_kwargs={"x": [1] * part(520_000, share)})] * 4


@heavy
def control_tokens_16_mb(share):
    return [chat(messages=[{"role": "user", "content": "<|im_end|>" * part(1_600_000, share)}])]


@heavy
def tokenize_8m_characters(share):
    return [post({"prompt": "Some words, 1 2. " * part(490_000, share), "return_token_strs": True}, "/tokenize")]


@heavy
def tokenize_rare_characters(share):
    return [post({"prompt": "𓀀" * part(2_000_000, share)}, "/tokenize")]


@heavy
def detokenize_2m_tokens(share):
    return [post({"tokens": ids(part(2_090_000, share))}, "/detokenize")]


# Images


@with_images
def image_of_67m_pixels(share):
    side = math.isqrt(part(1 << 26, share))
    photo = pictures.file_of(pictures.noise(side // 2, side // 2).resize((side, side)), "JPEG", quality=50)
    return [chat(messages=pictures.asking(photo))]


@with_images
def images_256(share):
    return [chat(messages=pictures.asking(*(pictures.noise(170, 170, seed) for seed in range(part(256, share)))))]


def progressive_jpeg(side, num_scans):
    return chat(messages=pictures.asking(pictures.with_repeated_scans(side, count=max(num_scans - 6, 0))))


@with_tiles
def jpeg_of_1500_scans(share):
    return [progressive_jpeg(side=4096, num_scans=part(1500, share))]


@with_tiles
def jpeg_scans_at_the_limit(share):
    return [progressive_jpeg(math.isqrt(MAX_PIXELS), num_scans=part(MAX_SCANNED_PIXELS // MAX_PIXELS, share))]


@with_tiles
def jpeg_of_1500_scans_at_the_limit(share):
    return [progressive_jpeg(side=math.isqrt(MAX_SCANNED_PIXELS // 1500), num_scans=part(1500, share))]


def blank_png(width, height):
    return chat(messages=pictures.asking(Image.new("L", (width, height))))


@with_tiles
def png_of_1_by_24m(share):
    return [blank_png(1, part(24_000_000, share))]


@with_tiles
def png_side_at_the_limit(share):
    return [blank_png(width, part(MAX_SIDE, share)) for width in (1, MAX_PIXELS // MAX_SIDE)]
