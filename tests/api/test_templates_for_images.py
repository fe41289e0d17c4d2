"""The text of a model that also takes images: its template, where that lies, and its end tokens."""

import json
import shutil

import pytest

from octavo_api.generation.generation_config import end_tokens
from octavo_api.settings import TextSettings
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles

MESSAGES = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
TEMPLATES = {
    "strings": "{% for m in messages %}<{{ m.content }}>{% endfor %}",
    "parts": "{% for m in messages %}<{% for part in m.content %}{{ part.text }}{% endfor %}>{% endfor %}",
    "parts from the assistant": "{% for m in messages %}<"
    "{{ m.content if m.content is string and m.role == 'user' else m.content[0].text }}>{% endfor %}",
}


@pytest.mark.parametrize("takes", TEMPLATES)
def test_a_template_gets_content_in_the_form_that_it_reads(tiny_llama, takes):
    settings = TextSettings(model="m", chat_template=TEMPLATES[takes])
    template = ChatTemplate(Tokenizer(ModelFiles.open(tiny_llama)), settings)
    assert template.render(MESSAGES).text == "<one><two>"
    continued = template.render(MESSAGES, add_generation_prompt=False, continue_final_message=True)
    assert (continued.text, continued.prefill) == ("<one><two", "two")


def test_a_processors_template_is_used_if_the_tokenizer_has_none(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["parts"]}))
    template = ChatTemplate(Tokenizer(ModelFiles.open(str(folder))), TextSettings(model="m"))
    assert template.render(MESSAGES).text == "<one><two>"


@pytest.mark.parametrize(("top", "expected"), [({}, {7}), ({"eos_token_id": [8, 9]}, {8, 9})])
def test_end_tokens_come_from_the_text_config_unless_the_top_has_some(tmp_path, top, expected):
    (tmp_path / "config.json").write_text(json.dumps(top | {"text_config": {"eos_token_id": 7}}))
    assert end_tokens(ModelFiles.open(str(tmp_path)), tokenizer_end=None) == expected
