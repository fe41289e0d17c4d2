"""A stand-in for a model that reasons and calls tools: a tiny one, trained here until it knows two answers by heart."""

import torch
import transformers
from tokenizers import AddedToken

from tests.support.shapes.basic import LLAMA
from tests.support.tiny_models import sentencepiece_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.arguments.city }}</tool_call>{% endfor %}</s>"
    "{% endfor %}ai:{% if enable_thinking is false %}<think></think>{% endif %}"
)
QUESTION = [{"role": "user", "content": "oslo"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["oslo", "troms\u00f8"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
_LESSONS = {
    "sky now user:oslo</s>ai:": "<think>look</think>\n\n"
    '<tool_call>{"name": "sky", "arguments": {"city": "oslo"}}</tool_call>'
    '\n<tool_call>{"name": "now"}</tool_call></s>',
    "sky now user:oslo</s>assistant:<tool_call>oslo</tool_call><tool_call></tool_call></s>"
    "tool:wet</s>tool:nine</s>ai:": ("it rains</s>"),
}


def save_reciter(folder):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.backend_tokenizer.normalizer = tokenizer.backend_tokenizer.normalizer[1]  # no space after each tag
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, vocab_size=len(tokenizer)))
    lessons = [[tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in _LESSONS.items()]
    optimizer, threads = torch.optim.Adam(model.parameters(), 5e-3), torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(80):
        optimizer.zero_grad()
        for prompt, answer in lessons:
            model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.step()
    torch.set_num_threads(threads)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
