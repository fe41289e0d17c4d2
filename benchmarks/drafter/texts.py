"""What the model writes in one narrow domain, since minutes of training teach no more than that."""

import itertools
import random

from octavo import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 96
GREEDY = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)

_TRAINING_TEXTS = 480
_HELD_OUT_TEXTS = 32
_READERS = "my manager, a customer, my team, a supplier, my teacher, our landlord, a colleague, the director"
_PURPOSES = "ask about, apologize for, thank them for, remind them of, cancel, confirm, postpone, complain about"
_SUBJECTS = (
    "the meeting, the delivery, the invoice, the report, the interview, the workshop, the contract, the order, "
    "the presentation, the visit, the payment, the project review"
)


def write_texts():
    """No held-out prompt is among those for training."""
    choices = list(itertools.product(*(words.split(", ") for words in (_READERS, _PURPOSES, _SUBJECTS))))
    chats = [
        [
            {"role": "system", "content": "You write emails."},
            {"role": "user", "content": f"Write an email to {reader} to {purpose} {subject}."},
        ]
        for reader, purpose, subject in random.Random(0).sample(choices, _HELD_OUT_TEXTS + _TRAINING_TEXTS)
    ]
    with LLM(MODEL, speculative_config="none", max_model_len=256) as llm:
        replies = llm.chat(chats, GREEDY)
    texts = [{"prompt": list(each.prompt_token_ids), "answer": list(each.outputs[0].token_ids)} for each in replies]
    return {"held_out": texts[:_HELD_OUT_TEXTS], "training": texts[_HELD_OUT_TEXTS:]}
