"""Asking a model of the `speculators` library for its logits, which its forward pass gives only to its loss."""

import sys
from unittest.mock import patch

import torch


@torch.no_grad()
def run_blocks(drafter, batch):
    """The logits of the block at each anchor, [anchors, draft tokens, draft vocabulary], and the library's metrics.

    The anchors are the tokens of `loss_mask`, less the last `block_size`. DSpark's Markov head reads the true tokens.
    """
    module = sys.modules[type(drafter).__module__]
    num_anchors = int(batch["loss_mask"][0, : -drafter.block_size].sum())
    _, options = drafter.get_trainer_kwargs(loss_fn="ce", loss_implementation="eager", max_anchors=num_anchors)
    with patch.object(module, "compute_metrics", wraps=module.compute_metrics) as compute_metrics:
        _, _, metrics = drafter(**batch, **options)
    logits = compute_metrics.call_args.args[0].view(num_anchors, drafter.block_size, -1)
    return logits[:, 0 if drafter.config.sample_from_anchor else 1 :], metrics
