"""`octavo.data` on a Ray cluster of one node, which listens on loopback and reports to nobody."""

import contextlib
import os

# Ray reads these on import.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, the node's address is then 127.0.0.1

import psutil
import pytest
import ray

from octavo import LLM, EngineArgs, SamplingParams, StartupError
from octavo.data import generate
from tests.support.services import is_gone, wait_until
from tests.support.tiny_models import save_model

ROWS = 10_000
PARAMS = SamplingParams(max_tokens=8, logprobs=0)
MIB = 1 << 20
LUGGAGE_BYTES = 20_000  # in each row, so that a process that kept its rows would show it


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    # Even with usage statistics off, Ray asks each cloud's metadata address where it is, unless this file tells it.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        patch.setenv("HOME", str(home))
        ray.init(address="local", include_dashboard=False, num_cpus=4, num_gpus=0, object_store_memory=200 * MIB)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("tiny llama"))
    return EngineArgs(folder, max_model_len=128, max_num_seqs=64, kv_cache_memory_bytes="4M", cpu_threads=1)


@pytest.fixture(scope="module")
def llm(model):
    with LLM.from_engine_args(model) as llm:
        yield llm


def numbered_rows(count, rows_a_block):
    def written(row):
        return row | {"prompt": f"Row {row['id'] % 5000}", "luggage": bytes(LUGGAGE_BYTES)}

    return ray.data.range(count, override_num_blocks=count // rows_a_block).map(written)


def actors():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "RowActor" in " ".join(process.cmdline()) and len(process.children()) == 2:
                found.append(process)
    return found


def private_memory():
    """Of the driver, the actors, and their engines and workers. Ray's object store has a fixed size."""
    processes = [psutil.Process(), *(each for actor in actors() for each in (actor, *actor.children()))]
    assert len(processes) == 7
    return sum(process.memory_full_info().uss for process in processes)


def test_a_killed_actor_changes_no_row(model, llm):
    rows = []
    for row in generate(numbered_rows(ROWS, 200), model, PARAMS, concurrency=2).drop_columns("luggage").iter_rows():
        rows.append(row)
        if len(rows) == ROWS // 10:
            victim, _ = wait_until(lambda: len(found := actors()) == 2 and found)
            orphans = victim.children()
            victim.kill()
    assert all(map(is_gone, orphans))
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(ROWS))

    params = [PARAMS.model_copy(update={"seed": row["sampling_seed"]}) for row in rows]
    for row, result in zip(rows, llm.generate([row["prompt"] for row in rows], params, use_tqdm=False), strict=True):
        (output,) = result.outputs
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert (row["generated_text"], list(row["generated_tokens"])) == (output.text, output.token_ids)
        assert (list(row["generated_logprobs"]), row["finish_reason"]) == (logprobs, output.finish_reason)
    assert len({row["sampling_seed"] for row in rows}) == ROWS  # though each prompt is there twice

    undisturbed = generate(numbered_rows(ROWS, 125), model, PARAMS, batch_size=50).select_columns(
        ["id", "sampling_seed"]
    )
    assert {row["id"]: row["sampling_seed"] for row in undisturbed.iter_rows()} == {
        row["id"]: row["sampling_seed"] for row in rows
    }


def test_memory_does_not_grow_with_the_rows(model):
    first, last = ROWS // 2, 3 * ROWS // 2
    memory = {}
    stage = generate(numbered_rows(3 * ROWS, 200), model, PARAMS, concurrency=2)
    for count, _ in enumerate(stage.iter_rows(), 1):
        if count in (first, ROWS, last):
            memory[count] = private_memory()
        if count == last:
            break
    print({count: f"{size / MIB:.0f} MiB" for count, size in memory.items()})
    assert memory[last] - memory[first] < (last - first) * LUGGAGE_BYTES / 10


def test_rows_of_every_kind_and_bad_ones_among_them(model, llm):
    chat = [{"role": "user", "content": "Hi"}]
    good = [
        {"messages": chat, "prompt": "its source"},
        {"prompt_token_ids": [5, 6, 7]},
        {"prompt": "a", "sampling_params": {"seed": 3, "max_tokens": 2}},
        {"prompt": "a", "sampling_params": {"temperature": 0.5}},
    ]
    bad = {
        "maximum context length": {"prompt": "a" * 500},
        "needs a string as prompt": {},
        "top_p": {"prompt": "a", "sampling_params": {"top_p": 7}},
        "a row has one output": {"prompt": "a", "sampling_params": {"n": 2}},
        "role": {"messages": [{"content": "Hi"}]},
    }
    blank = dict.fromkeys(["messages", "prompt", "prompt_token_ids", "sampling_params"])
    given = [blank | row | {"id": index} for index, row in enumerate([*good, *bad.values()])]

    def run(num_blocks):
        dataset = ray.data.from_items(given, override_num_blocks=num_blocks)
        return sorted(
            generate(dataset, model, PARAMS, batch_size=len(given) // num_blocks).take_all(), key=lambda row: row["id"]
        )

    def params(row, **changes):
        return PARAMS.model_copy(update={"seed": row["sampling_seed"], **changes})

    rows = run(num_blocks=1)
    expected = [
        *llm.chat(chat, params(rows[0])),
        *llm.generate({"prompt_token_ids": [5, 6, 7]}, params(rows[1])),
        *llm.generate("a", [params(rows[2], seed=3, max_tokens=2)]),
        *llm.generate("a", [params(rows[3], temperature=0.5)]),
    ]
    for row, result in zip(rows, expected, strict=False):
        assert (list(row["generated_tokens"]), row["generation_error"]) == (result.outputs[0].token_ids, None)
        assert row["num_input_tokens"] == len(result.prompt_token_ids)
    for row, cause in zip(rows[len(good) :], bad, strict=True):
        assert cause in row["generation_error"]
        assert row["generated_text"] is None
    assert [row["sampling_seed"] for row in run(num_blocks=len(given))] == [row["sampling_seed"] for row in rows]


def test_a_mistake_ends_the_job_and_is_named(model):
    rows = ray.data.from_items([{"text": "a"}])
    with pytest.raises(StartupError, match="--max-num-seqs many"):
        generate(rows, EngineArgs("m", max_num_seqs="many"))
    with pytest.raises(ValueError, match="a row has one output"):
        generate(rows, model, SamplingParams(n=2))
    with pytest.raises(Exception, match="needs one of the columns prompt"):
        generate(rows, model).take_all()
    with pytest.raises(Exception, match="/no/model"):
        generate(rows, EngineArgs("/no/model")).take_all()
