"""`octavo.data` on a Ray cluster of one node, which listens on loopback and reports to nobody."""

import contextlib
import os

# Ray reads these on import.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, the node's address is then 127.0.0.1
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # at its 15, any other work on the machine starves the actors

import psutil
import pytest
import ray

from octavo import LLM, EngineArgs, SamplingParams, StartupError
from octavo.data import generate
from tests.support.services import is_gone, wait_until
from tests.support.tiny_models import save_model

ROWS = 10_000
PARAMS = SamplingParams(max_tokens=4, logprobs=0)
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


def prompt_of(number):
    return f"Row {number % (ROWS // 2)}"


def numbered_rows(count, rows_a_block):
    def written(row):
        return row | {"prompt": prompt_of(row["id"]), "luggage": bytes(LUGGAGE_BYTES)}

    return ray.data.range(count, override_num_blocks=count // rows_a_block).map(written)


def actors():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "RowActor" in " ".join(process.cmdline()) and len(process.children()) == 2:
                found.append(process)
    return found


def own_memory():
    """Of the driver, the actors, and their engines and workers. Ray's object store is shared, and has a fixed size."""
    processes = [psutil.Process(), *(each for actor in actors() for each in (actor, *actor.children()))]
    assert len(processes) == 7
    return sum(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes))


def answers_of(stage, after_each):
    """By id. `after_each` is given the number of rows so far."""
    answers = {}
    for count, row in enumerate(stage.iter_rows(), 1):
        assert row["id"] not in answers
        lists = list(row["generated_tokens"]), list(row["generated_logprobs"])
        answers[row["id"]] = row["sampling_seed"], row["generated_text"], *lists, row["finish_reason"]
        after_each(count)
    return answers


@pytest.fixture(scope="module")
def undisturbed(model):
    """The answers, and the memory at two numbers of rows."""
    memory = {}

    def measure(count):
        if count in (ROWS // 4, 3 * ROWS // 4):
            memory[count] = own_memory()

    return answers_of(generate(numbered_rows(ROWS, 100), model, PARAMS, concurrency=2), measure), memory


def test_the_cluster_listens_on_loopback_only():
    assert ray.data.range(4).count() == 4
    hosts = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}


def test_two_actors_give_the_rows_of_one_llm(undisturbed, llm):
    answers, _ = undisturbed
    seeds = [answers[number][0] for number in range(ROWS)]
    assert len(answers) == len(set(seeds)) == ROWS  # though each prompt is there twice
    params = [PARAMS.model_copy(update={"seed": seed}) for seed in seeds]
    for number, result in enumerate(llm.generate(list(map(prompt_of, range(ROWS))), params, use_tqdm=False)):
        (output,) = result.outputs
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert answers[number][1:] == (output.text, output.token_ids, logprobs, output.finish_reason)


def test_memory_does_not_grow_with_the_rows(undisturbed):
    _, memory = undisturbed
    print({count: f"{size / MIB:.0f} MiB" for count, size in memory.items()})
    first, last = memory
    assert memory[last] - memory[first] < (last - first) * LUGGAGE_BYTES / 4


def test_a_killed_actor_and_other_batches_change_no_row(undisturbed, model):
    orphans = []

    def kill(count):
        if count == ROWS // 10:
            victim, _ = wait_until(lambda: len(found := actors()) == 2 and found)
            orphans.extend(victim.children())
            victim.kill()

    stage = generate(numbered_rows(ROWS, 125), model, PARAMS, concurrency=2, batch_size=50)
    assert answers_of(stage, kill) == undisturbed[0]
    assert list(map(is_gone, orphans)) == [True, True]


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
