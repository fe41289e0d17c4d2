"""A stand-in for a model that reads a file with a tool. Its weights are set by hand, so it suits prompts of any length.

It says its call, unless SECRET is anywhere in its prompt, and then its answer. Each piece of those is a token that
no text is cut into, and that leads to the next. One attention head looks for the secret.
"""

import json
import os

import tokenizers
import torch
import transformers

from tests.support.servers import SMOL

SECRET = "fjord-7319"
ANSWER = f"The note says {SECRET}."
_WIDTH = 128
_ALWAYS, _NO_PIECE, _IS_SECRET, _SAW_SECRET, _FIRST_PIECE = range(5)  # what the hidden state's places stand for
_PIECE_CHARACTERS = 9


def _scripts(tokenizer, name, arguments):
    """The call and the answer as the template writes them, without what opens and closes a turn."""

    def render(*turns):
        tools = [{"type": "function", "function": {"name": name, "description": "", "parameters": {}}}]
        messages = [{"role": "user", "content": "a"}, *turns]
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=not turns)

    call = {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}
    turn = {"role": "assistant", "reasoning_content": "Let me see.", "thinking": "Let me see."}
    called = render(turn | {"content": "", "tool_calls": [call]})
    answered = render(turn | {"content": ANSWER})
    opening = render()
    closing = answered.rpartition(ANSWER)[2]
    shared = len(os.path.commonprefix([opening, called, answered]))  # noqa: RUF071 (they are no paths)
    return [text[shared:].removesuffix(closing) for text in (called, answered)]


def _add_pieces(vocabulary, text):
    """Returns their ids."""
    spelled = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    ids = []
    while spelled:
        lengths = range(min(_PIECE_CHARACTERS, len(spelled)), len(spelled) + 1)
        is_new = (n for n in lengths if spelled[:n] not in vocabulary and spelled[n:] not in vocabulary)
        length = next(is_new)
        ids.append(vocabulary.setdefault(spelled[:length], len(vocabulary)))
        spelled = spelled[length:]
    return ids


@torch.no_grad()
def save_scripted_model(folder, template, name, arguments, context):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, chat_template=template)
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    call, answer = (_add_pieces(described["model"]["vocab"], text) for text in _scripts(tokenizer, name, arguments))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described)),
        chat_template=template,
        **tokenizer.special_tokens_map,
    )
    tokenizer.add_tokens([SECRET])
    tokenizer.save_pretrained(folder)

    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=16,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},  # so that a head's last place does not turn
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config)
    for weight_name, weight in model.named_parameters():
        weight.fill_("norm" in weight_name)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    embeddings[:, [_ALWAYS, _NO_PIECE]] = 1
    embeddings[tokenizer.convert_tokens_to_ids(SECRET), _IS_SECRET] = 1
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight[-1, _ALWAYS] = attention.k_proj.weight[-1, _IS_SECRET] = 2
    attention.v_proj.weight[0, _IS_SECRET] = 1
    attention.o_proj.weight[_SAW_SECRET, 0] = 0.15  # about 1, after the norm's scale
    head[call[0], _NO_PIECE] = 10
    head[answer[0], _SAW_SECRET] = 20
    following = [*call[1:], tokenizer.eos_token_id, *answer[1:], tokenizer.eos_token_id]
    for place, (piece, after) in enumerate(zip(call + answer, following, strict=True), start=_FIRST_PIECE):
        embeddings[piece, [_NO_PIECE, place]] = torch.tensor([0.0, 1.0])
        head[after, place] = 30
    model.save_pretrained(folder)
