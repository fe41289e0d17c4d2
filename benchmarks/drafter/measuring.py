"""Acceptance on the held-out texts, in the library and in Octavo, and Octavo's speed.

The library scores a block at every token of a text. A server starts one only where the last draft ended, which is
more often a hard place. So the two are compared at the anchors that Octavo came to, with drafts of full length.
"""

import json
import statistics
from collections import Counter

from speculators.models.dspark import DSparkDraftModel

from benchmarks.common import timed
from benchmarks.drafter.texts import MODEL
from benchmarks.drafter.training import BLOCK_SIZE, pack, read_texts
from checks.drafters.library import run_blocks
from octavo_proto.steps import Sampling
from tests.support import dflash, drafts, in_process
from tests.support.servers import Server

_TIMED_TEXTS = 12


def ask_library(folder, texts):
    """Its own metrics, and for each text its draft at each anchor."""
    config = DSparkDraftModel.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "sdpa"
    drafter = DSparkDraftModel.from_pretrained(folder, config=config)
    totals, by_text = Counter(), []
    for sample in read_texts(texts):
        logits, metrics = run_blocks(drafter, pack([sample]))
        totals.update({name: float(value) for name, value in metrics.items()})
        best = logits.argmax(dim=-1)
        by_text.append((best + drafter.d2t[best]).tolist())
    return {"metrics": totals, "drafts": by_text}


def compare_acceptance(folder, texts, library):
    worker = in_process.load(MODEL, speculative_config={"model": str(folder)}, max_model_len=256)
    everywhere, theirs, ours = [], [], []  # each draft, with the tokens that the model wrote there
    for text, by_anchor in zip(texts, library["drafts"], strict=True):
        prompt, answer = text["prompt"], text["answer"]
        with drafts.at_any_cost(), dflash.recorded() as made:
            (outputs,) = in_process.generate(worker, [(prompt, len(answer), Sampling(temperature=0))])
        assert [output.token for output in outputs] == answer, "delete the texts, which another kind of CPU wrote"
        everywhere += [(draft, answer[anchor + 1 :]) for anchor, draft in enumerate(by_anchor)]
        for draft in made:
            anchor = len(draft.after) - 1 - len(prompt)
            if len(draft.tokens) == BLOCK_SIZE:
                ours.append((draft.tokens, answer[anchor + 1 :]))
                theirs.append((by_anchor[anchor], answer[anchor + 1 :]))

    def mean(name):
        return library["metrics"][f"{name}_sum"] / library["metrics"][f"{name}_total"]

    accuracies = " ".join(f"{mean(f'position_{depth}_acc'):.3f}" for depth in range(BLOCK_SIZE))
    print(f"the library's own metrics, which hold the target to the draft vocabulary: {mean('eal'):.3f} tokens a step")
    print(f"  and the accuracy at each position, given the true tokens before it: {accuracies}")
    print(f"{'':31} drafts  tokens a step  share accepted up to each position")
    _print_row("library, at every anchor", everywhere)
    _print_row("library, at Octavo's anchors", theirs)
    _print_row("Octavo", ours)
    alike = sum(_num_accepted(*one) == _num_accepted(*other) for one, other in zip(ours, theirs, strict=True))
    print(f"both accept the same number of tokens at {alike} of {len(ours)} anchors")


def _num_accepted(draft, written):
    return next((depth for depth, token in enumerate(draft) if token != written[depth]), len(draft))


def _print_row(name, pairs):
    counts = [_num_accepted(*pair) for pair in pairs]
    shares = " ".join(f"{statistics.mean(count > depth for count in counts):.3f}" for depth in range(BLOCK_SIZE))
    print(f"{name:31} {len(counts):6}  {1 + statistics.mean(counts):13.3f}  {shares}")


def compare_speed(folder, texts):
    """For one client, with drafts as long as the server chooses. The two servers take turns."""
    flags = "serve", MODEL, "--max-model-len", 256, "--speculative-config"
    with Server(*flags, "none") as plain, Server(*flags, json.dumps({"model": str(folder)})) as speculating:
        pairs = [[_speed(server, text) for server in (plain, speculating)] for text in texts[:_TIMED_TEXTS]]
        drafted, accepted = (
            speculating.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
    without, with_drafter = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(second / first for first, second in pairs)
    print(f"tokens a second: {without:.0f} with none, {with_drafter:.0f} with the drafter; median ratio {ratio:.2f}")
    print(f"the server accepted {accepted:.0f} of {drafted:.0f} draft tokens")


def _speed(server, text):
    answer = text["answer"]
    body = {"max_tokens": len(answer), "temperature": 0, "return_token_ids": True}
    reply, seconds = timed(lambda: server.complete(text["prompt"], **body))
    assert reply["choices"][0]["token_ids"] == answer
    return len(answer) / seconds
