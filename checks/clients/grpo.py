"""Trains a LoRA with TRL's GRPOTrainer, on a server's rollouts. Its arguments are the model, the URL and a folder."""

import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import NonCallableMock

STEPS = 20
PROMPTS = ["My friend said", "The reason is", "Yesterday we", "In the end", "It is known that", "Once there was"]

# A stand-in for vLLM, as docs/training.md has it. TRL imports these modules, and calls none of them for a LoRA.
vllm = NonCallableMock(__version__="0.32.0", __spec__=ModuleSpec("vllm", None))
transfer = ".distributed.weight_transfer"
for part in ["", ".sampling_params", ".utils.network_utils", f"{transfer}.nccl_common", f"{transfer}.packed_tensor"]:
    sys.modules[f"vllm{part}"] = vllm


def train(model, url, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def brevity(completions, completion_ids, **_):
        with (folder / "rollouts.jsonl").open("a") as file:
            print(json.dumps(completion_ids), file=file)
        return [-len(text) for text in completions]

    config = GRPOConfig(
        output_dir=str(folder),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=STEPS,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        temperature=0.9,
        learning_rate=3e-3,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=model,
        reward_funcs=brevity,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    assert not vllm.mock_calls
    (folder / "steps.json").write_text(json.dumps(trainer.state.log_history[:STEPS]))


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
