"""Images and adapters against transformers and PEFT at every position, and under the rule."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from octavo_api.generation.processor import Processor, RouteOptions
from octavo_api.images.reader import take_images
from octavo_api.requests.prepared import Limits
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_proto.steps import AdapterSource, ImageSource, Load
from octavo_runtime.adapters import AdapterFiles
from octavo_runtime.errors import StartupError
from octavo_worker.step import adapters as step_adapters
from octavo_worker.step.resources import Resources
from tests.support import pictures, probes
from tests.support.adapters import save_adapter
from tests.support.services import wait_until
from tests.support.shapes.basic import GEMMA4_SMALL, VOCAB_SIZE
from tests.support.tiny_models import NESTED, edit_config, edit_tensors, random_model
from tests.worker.test_models import ON_GPU, TRITON, round_in_place

LIMITS = Limits(max_model_len=512, vocab_size=VOCAB_SIZE, max_requests=1, schedules_by_priority=False)
IMAGE_CASES = {family: (family, {}) for family in pictures.KINDS if family in NESTED}
IMAGE_CASES["gemma4"] = "gemma4", {"use_bidirectional_attention": "vision"}
IMAGE_CASES["gemma4-small"] = "gemma4", GEMMA4_SMALL
# A family, the adapter's options, and the quantization.
ADAPTER_CASES = {
    "llama": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"v_proj": 16}, "alpha_pattern": {"1.mlp.up_proj": 3}},
        None,
    ),
    "some layers": ("qwen3", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}, None),
    "int4": ("qwen3", {}, "int4"),
    "gpt2": ("gpt2", {"fan_in_fan_out": True}, None),
    "phi3": ("phi3", {}, None),
    "gemma4": ("gemma4_text", {}, None),
    "qwen3_5": ("qwen3_5_text", {}, None),
    "beside experts": ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"]}, None),
    "latent": ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}, None),
    "mamba2": ("nemotron_h", {"target_modules": r".*mixer\.(in|[qkvo]|fc[12]_latent)_proj"}, None),
    "kda": ("glm5_next", {"target_modules": r".*self_attn\.(([qkvob]|[qg]_[ab]|.*f_b)_proj|indexer\.w(k|q_b))"}, None),
    "compressed": ("deepseek_v4", {"target_modules": r".*self_attn.*\.(q_[ab]|kv|gate|o_b)_proj"}, None),
    "qwen4": ("qwen4_exp_text", {"target_modules": r".*(attn|ple)\..*_proj(_\w+)?"}, None),
}


async def prepared(folder, messages):
    processor = Processor(TextSettings(model=str(folder)))
    bare, sources = take_images(messages)
    images = await processor.image_reader("messages").read(sources, "messages", LIMITS.max_model_len)
    chat = processor.chat_template.render(bare, images=images)
    prompt = {"prompt": chat, "add_special_tokens": False}
    return (await processor.prepare(prompt, SamplingParams(), LIMITS, RouteOptions())).message


def image_case(name, folder, is_short=False):
    family, changes = IMAGE_CASES[name]
    return image_job(pictures.save_vision_model(folder, family, **changes), folder, is_short)


def image_job(model, folder, is_short=False):
    """A job for `probes.traces`, and a function from tokens to the expected logprobs."""
    shown = [pictures.noise(70, 60)] if is_short else [pictures.noise(150, 70), pictures.noise(60, 131, seed=1)]
    parts = shown if is_short else ["what is this", shown[0], "and", shown[1], "say"]
    request = asyncio.run(prepared(folder, pictures.asking(*parts)))
    skipped = request.images[0].starts[0] - 1 if is_short else 0
    images = []
    for number, image in enumerate(request.images):
        (path := folder / f"{number}.png").write_bytes(image.data)
        starts = [start - skipped for start in image.starts]
        images.append({"path": path, "starts": starts, "run_length": image.run_length, "columns": image.columns})
    end = images[0]["starts"][0] + images[0]["run_length"] + 1 if is_short else None
    prompt = request.prompt_tokens[skipped:][:end]
    job = {
        "model": folder,
        "prompt": prompt,
        "new_tokens": 2 if is_short else 4,
        "allowed": [5, 6, 7],
        "images": images,
    }
    return job | {"flags": {"max_model_len": 512}}, lambda tokens: pictures.reference_logprobs(model, tokens, shown)


def adapter_case(name, folder, is_short=False):
    family, options, quantization = ADAPTER_CASES[name]
    model = random_model(family)
    model.save_pretrained(folder)
    if quantization:
        round_in_place(model, quantization)
    adapters = [folder / "ours", folder / "other"]
    merged, _ = (save_adapter(model, path, seed=seed, **options) for seed, path in enumerate(adapters))
    prompt = list(range(3, 8 if is_short else 50))
    job = {"model": folder, "prompt": prompt, "new_tokens": 2 if is_short else 4, "allowed": [], "adapters": adapters}
    flags = {"enable_lora": True, "max_loras": 2, "quantization": quantization, "max_model_len": 128}
    return job | {"flags": flags}, lambda tokens: merged(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()


def check(found, expected):
    alone = found["alone"]
    difference = np.abs(np.array(alone["logprobs"]) - np.asarray(expected(alone["tokens"][:-1]))).max()
    print(f"logprobs differ by at most {difference:.1e}")
    assert difference < 1e-3
    probes.assert_same_every_way(found)


CASES = {f"images of {name}": (image_case, name) for name in IMAGE_CASES}
CASES |= {f"adapter on {name}": (adapter_case, name) for name in ADAPTER_CASES}


@pytest.mark.parametrize("case", CASES)
def test_on_the_cpu(case, tmp_path):
    make, name = CASES[case]
    job, expected = make(name, tmp_path)
    check(probes.traces(**job, every_way=True), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["images of gemma3", "images of qwen3_vl", "adapter on some layers"])
def test_in_triton(case, tmp_path):
    make, name = CASES[case]
    job, expected = make(name, tmp_path, is_short=not ON_GPU)
    flags = job["flags"] | TRITON | {"block_size": 16}  # so that these prompts fill some, and are cached
    check(probes.traces(**job | {"flags": flags}, every_way=True), expected)


if ON_GPU:

    @pytest.mark.parametrize("case", ["images of qwen3_vl", "adapter on llama"])
    def test_in_triton_the_rule_holds_in_bfloat16(case, tmp_path):
        make, name = CASES[case]
        job, _ = make(name, tmp_path)
        flags = job["flags"] | TRITON | {"block_size": 16, "dtype": "bfloat16"}
        probes.assert_same_every_way(probes.traces(**job | {"flags": flags}, every_way=True))


@pytest.mark.exhaustive
def test_in_triton_a_fused_activation_has_the_bits_that_it_has_beside_an_adapter(tmp_path):
    job, _ = adapter_case("llama", tmp_path, is_short=not ON_GPU)
    worker = probes.load(tmp_path, **job["flags"] | TRITON | {"dtype": "bfloat16"})
    beside = probes.trace(worker, job["prompt"], new_tokens=2, others=[[4, 5]], adapters=[None, tmp_path / "other"])
    assert beside == probes.trace(worker, job["prompt"], new_tokens=2)


def test_a_request_with_no_adapter_has_the_base_models_bits_beside_one(tmp_path):
    job, _ = adapter_case("llama", tmp_path)
    worker = probes.load(tmp_path, **job["flags"])
    plain = probes.trace(probes.load(tmp_path, max_model_len=128), job["prompt"], new_tokens=3)
    beside = probes.trace(worker, job["prompt"], new_tokens=3, others=[[4, 5]], adapters=[None, tmp_path / "other"])
    assert beside == plain


def test_an_adapter_leaves_nothing_in_its_lora_slot_for_the_next(tmp_path):
    job, _ = adapter_case("llama", tmp_path)
    save_adapter(random_model("llama"), tmp_path / "narrow", target_modules=["q_proj"])
    worker = probes.load(tmp_path, **job["flags"] | {"max_loras": 1})
    first, _, again = (
        probes.trace(worker, job["prompt"], new_tokens=2, adapters=[tmp_path / name])
        for name in ("narrow", "ours", "narrow")
    )
    assert again == first


def test_an_adapter_that_another_rank_cannot_load_is_reported_by_rank_0(monkeypatch):
    barrier = threading.Barrier(2, timeout=10)
    said = []

    class StandInAgreement:
        def __init__(self, thread):
            self.rank = len(said)
            said.append(None)

        def highest(self, values):
            said[self.rank] = values
            barrier.wait()
            highest = max(said)
            barrier.wait()
            return highest

    def lacks_one(message):
        if message.source == "lost":
            raise OSError("no such folder")

    monkeypatch.setattr(step_adapters, "Agreement", StandInAgreement)
    first, second = Resources(), Resources()
    for rank, read in ((first, lambda _: None), (second, lacks_one)):  # the first is reset before the second has begun
        rank.loaders[AdapterSource] = step_adapters.adapter_loader(read)
        for sources in (["found", "found"], ["lost", "found"]):
            rank.reset()
            for number, source in enumerate(sources, start=1):
                rank.load(Load(number, AdapterSource(digest=b"", source=source, revision="")))
    errors = {}

    def has_both():
        errors.update((answer.id, answer.error) for answer in first.take_loaded())
        return len(errors) == 2

    wait_until(has_both)
    assert "rank 1 of the worker could not load" in errors[1]
    assert not errors[2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora is set.*DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save is set"),
        ({"target_modules": [], "target_parameters": ["experts.down_proj"]}, "adapters on experts"),
        ({"target_modules": ["embed_tokens"]}, "has the tensor .*embed_tokens"),
        ({"target_modules": ["q_proj"], "r": 17}, "has rank 17, and --max-lora-rank is 16"),
    ],
)
def test_what_an_adapter_may_not_have_is_refused_by_name(tmp_path, options, words):
    model = random_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    save_adapter(model, tmp_path / "adapter", **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(StartupError, match=words):
        probes.load(tmp_path, enable_lora=True, lora_modules=[f"a={tmp_path}/adapter"])


def test_an_adapter_may_have_other_tensors_that_change_nothing(tmp_path):
    model = random_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    for name in ("plain", "more"):
        save_adapter(model, tmp_path / name, target_modules=["q_proj"])
    table = model.lm_head.weight.detach()
    tower = "base_model.model.model.visual.blocks.0.attn.qkv"
    spare = {f"{tower}.lora_A.weight": torch.ones(5, 8), f"{tower}.lora_B.weight": torch.zeros(8, 5)}
    spare |= {"base_model.model.model.embed_tokens.weight": table, "base_model.model.lm_head.weight": table}
    edit_tensors(tmp_path / "more", spare, file="adapter_model.safetensors")
    flags = {"enable_lora": True, "lora_modules": [f"a={tmp_path}/more"]}
    worker = probes.load(tmp_path, **flags)
    plain, more = (probes.trace(worker, [3, 4], new_tokens=2, adapters=[tmp_path / name]) for name in ("plain", "more"))
    assert more == plain

    for name in (f"{tower}.lora_B.weight", "base_model.model.lm_head.weight"):
        edit_tensors(tmp_path / "more", spare | {name: spare[name] + 1}, file="adapter_model.safetensors")
        with pytest.raises(StartupError, match=f"has the tensor {name.split('.lora')[0]}"):
            probes.load(tmp_path, **flags)


def test_an_adapter_may_name_layers_as_the_models_makers_do(tmp_path):
    model = random_model("deepseek_v4")
    model.save_pretrained(tmp_path)
    for name in ("ours", "theirs"):
        save_adapter(model, tmp_path / name, target_modules=["q_a_proj"])
    tensors = load_file(tmp_path / "ours" / "adapter_model.safetensors")
    renamed = {name.replace("self_attn.q_a_proj", "attn.wq_a"): tensor for name, tensor in tensors.items()}
    renamed["base_model.model.head.weight"] = model.lm_head.weight.detach()
    edit_tensors(tmp_path / "theirs", dict.fromkeys(tensors) | renamed, file="adapter_model.safetensors")
    worker = probes.load(tmp_path, enable_lora=True, max_model_len=128)
    ours, theirs = (
        probes.trace(worker, [3, 4], new_tokens=2, adapters=[tmp_path / name]) for name in ("ours", "theirs")
    )
    assert theirs == ours != probes.trace(worker, [3, 4], new_tokens=2)


def test_a_failed_load_says_whose_fault_it_is_and_shows_no_path(tmp_path):
    model = pictures.save_vision_model(tmp_path, "qwen3_vl")
    save_adapter(model, tmp_path / "wide", target_modules=["q_proj"], r=17)
    digest = AdapterFiles.open(str(tmp_path / "wide"), TextSettings(model="unused")).digest()
    resources = probes.load(tmp_path, enable_lora=True)[0].resources

    def answer_to(source):
        answers = []
        resources.load(Load(1, source))
        wait_until(lambda: answers.extend(resources.take_loaded()) or answers)
        return answers[0].error, answers[0].is_model_fault

    def adapter(folder, digest):
        return AdapterSource(digest=digest, source=str(tmp_path / folder), revision="")

    unreadable = "rank 0 of the worker could not load the adapter, and its log says why"
    assert answer_to(adapter("gone", digest)) == answer_to(adapter("wide", b"before a change")) == (unreadable, True)
    assert answer_to(adapter("wide", digest)) == ("the adapter has rank 17, and --max-lora-rank is 16", False)
    image = ImageSource(data=pictures.file_of(pictures.noise(50, 40)), num_tokens=9999)
    assert answer_to(image) == ("the worker could not encode an image, and its log says why", True)


def test_an_adapter_that_is_gone_or_was_damaged_since_does_not_stop_a_worker(tiny_llama, tmp_path, monkeypatch, caplog):
    assert probes.load(tiny_llama, enable_lora=True, lora_modules=[f"a={tmp_path}/gone"])[1].capacity.max_adapters
    assert "gone' is not a folder; its requests fail" in caplog.text

    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut off")
    flags = {"enable_lora": True, "lora_modules": [f"a={tmp_path}"]}
    with pytest.raises(StartupError, match="cannot read adapter_model"):
        probes.load(tiny_llama, **flags)
    monkeypatch.setenv("_OCTAVO_RESTART", "1")
    assert probes.load(tiny_llama, **flags)[1].capacity.max_adapters


def test_an_adapter_of_another_model_or_in_place_of_one_says_so(tmp_path, tiny_llama):
    save_adapter(random_model("llama", intermediate_size=90), tmp_path)
    with pytest.raises(StartupError, match=r"was made for another model.*down_proj"):
        probes.load(tiny_llama, enable_lora=True, lora_modules=[f"a={tmp_path}"])
    with pytest.raises(StartupError, match=r"is an adapter, not a model: serve .* --lora-modules NAME="):
        probes.load(tmp_path)


def test_a_tower_that_cannot_load_names_the_flag_that_skips_it(tmp_path):
    model = pictures.save_vision_model(tmp_path, "qwen3_vl")
    edit_config(tmp_path, vision_config=model.config.vision_config.to_dict() | {"depth": 2})
    with pytest.raises(StartupError, match=r"lacks the tensor visual.blocks.1.*--language-model-only"):
        probes.load(tmp_path)
    for flags in ({"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}):
        runner, info = probes.load(tmp_path, **flags)
        assert not info.image_settings
    runner.resources.load(Load(1, ImageSource(data=b"", num_tokens=1)))
    assert [answer.error for answer in runner.resources.take_loaded()] == ["this worker takes no ImageSource"]
