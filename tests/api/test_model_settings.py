"""--chat-template, --default-chat-template-kwargs and --override-generation-config."""

import asyncio
import json
import shutil

import pytest

from octavo_api.generation.generation_config import max_output_tokens, sampling_defaults
from octavo_api.generation.processor import Processor, RouteOptions
from octavo_api.requests.prepared import Limits
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles

MESSAGES = [{"role": "user", "content": "a"}]
JINJA = "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n"
FORMS = {
    "jinja": JINJA,
    "wrapped": json.dumps({"chat_template": JINJA}, indent=2, ensure_ascii=False),
    "pasted": '{"chat_template": "' + JINJA + '"}',
    "tokenizer config": json.dumps({"eos_token": "x", "chat_template": [{"name": "default", "template": JINJA}]}),
    "string": json.dumps(JINJA),
}


@pytest.fixture(scope="module")
def template_with(tiny_llama):
    tokenizer = Tokenizer(ModelFiles.open(tiny_llama))
    return lambda **flags: ChatTemplate(tokenizer, TextSettings(model="m", **flags))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_file_as_users_save_it(template_with, tmp_path, form, encoding, newline):
    path = tmp_path / "template"
    path.write_text(FORMS[form], encoding=encoding, newline=newline)
    assert template_with(chat_template=str(path)).render(MESSAGES).text == "é a\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"chat_template": "{{ messages }}",}', "broken JSON: line 1"),
        (b'// saved today\n{"chat_template": "{{ messages }}"}', "broken JSON: line 1"),
        (b'{"template": "{{ messages }}"}', 'is JSON, but its "chat_template"'),
        (JINJA.encode("cp1252"), "save it as UTF-8"),
        (b"", "neither a Jinja template"),
        (b"\n{% if %}", "line 2"),
    ],
)
def test_a_file_that_holds_no_template_is_refused(template_with, tmp_path, content, words):
    (tmp_path / "template").write_bytes(content)
    with pytest.raises(StartupError, match=words):
        template_with(chat_template=str(tmp_path / "template"))


def test_a_template_that_writes_json_is_a_template(template_with):
    template = template_with(chat_template='{"text": {{ messages[0].content | tojson }} }')
    assert template.render(MESSAGES).text == '{"text": "a" }'


@pytest.mark.parametrize(
    ("variables", "expected"),
    [(None, "False 1"), ({"think": True}, "True 1"), ({"think": None, "other": 0}, "False 0")],
)
def test_a_requests_variables_replace_the_default_ones(template_with, variables, expected):
    defaults = '{"think": false, "other": 1}'
    template = template_with(chat_template="{{ think }} {{ other }}", default_chat_template_kwargs=defaults)
    assert template.render(MESSAGES, variables=variables).text == expected


def test_a_default_variable_with_a_reserved_name_is_refused(template_with):
    with pytest.raises(StartupError, match="'tokenize' is not a template variable"):
        template_with(default_chat_template_kwargs={"tokenize": True})


@pytest.fixture
def files(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    stored = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "max_new_tokens": 50}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    return ModelFiles.open(str(folder))


def settings_with(overrides, source="auto"):
    return TextSettings(model="m", generation_config=source, override_generation_config=overrides)


def test_generation_overrides_replace_the_defaults_of_any_source(files):
    overrides = {"temperature": 0.1, "top_k": None, "do_sample": True, "pad_token_id": 0}
    assert sampling_defaults(files, settings_with(overrides)) == {"temperature": 0.1, "top_p": 0.9}
    assert sampling_defaults(files, settings_with(overrides, "vllm")) == {"temperature": 0.1}


@pytest.mark.parametrize(
    ("overrides", "asked", "expected"),
    [({}, 99, 99), ({"max_new_tokens": 7}, 99, 7), ({"max_new_tokens": 7}, None, 7), ({"max_new_tokens": 7}, 3, 3)],
)
def test_max_new_tokens_is_a_cap_only_when_the_operator_gives_it(files, overrides, asked, expected):
    processor = Processor(TextSettings(model=str(files.folder), override_generation_config=overrides))
    limits = Limits(max_model_len=200, vocab_size=1000, max_requests=1, schedules_by_priority=False)
    prepared = asyncio.run(processor.prepare("a", SamplingParams(max_tokens=asked), limits, RouteOptions()))
    assert prepared.message.max_tokens == expected


def test_a_cap_of_no_tokens_is_refused():
    with pytest.raises(StartupError, match="--override-generation-config has a bad max_new_tokens"):
        max_output_tokens(settings_with({"max_new_tokens": 0}))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"do_sample": False, "num_beams": 4, "eos_token_id": [1]}, "has do_sample, num_beams, eos_token_id, and"),
        ({"temperature": -1}, "--override-generation-config has a bad temperature"),
    ],
)
def test_a_generation_override_that_would_not_be_applied_is_refused(files, overrides, words):
    with pytest.raises(StartupError, match=words):
        sampling_defaults(files, settings_with(overrides))
