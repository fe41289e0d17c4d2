"""The experts that transformers' routers choose."""

import re

import numpy as np
import torch


@torch.no_grad()
def assert_routed_as_in_transformers(model, tokens, found):
    """`found` is of all but the last token. transformers promises no order among a token's experts."""
    expected = np.zeros((len(tokens) - 1, model.config.get_text_config().num_hidden_layers, found.shape[2]), np.int64)

    def hook_for(layer):
        def keep(module, arguments):
            expected[:, layer] = arguments[1]

        return keep

    hooks = [
        module.register_forward_pre_hook(hook_for(int(match[1])))
        for name, module in model.named_modules()
        if (match := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name))
    ]
    model(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))
