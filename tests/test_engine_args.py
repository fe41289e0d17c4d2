"""A script's command line and its EngineArgs, up to the settings that `LLM` makes of them."""

import argparse
import dataclasses
import pickle
import shlex
import subprocess
import sys

import pytest

from octavo import AsyncEngineArgs, EngineArgs, StartupError
from octavo._flags.vllm_serve import SERVE
from octavo._local import settings_from
from octavo._settings import LINK_FIELDS, LocalSettings
from octavo.utils.argparse_utils import FlexibleArgumentParser
from octavo.utils.print_utils import print_embeddings


def values_of(model, **keywords):
    """What `LLM` would run with."""
    return settings_from(model, keywords).model_dump()


def parse(line):
    return EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(shlex.split(line))


def test_there_is_a_field_and_a_flag_for_each_argument_of_llm():
    names = {field.name for field in dataclasses.fields(EngineArgs)}
    assert names == (LocalSettings.model_fields.keys() | SERVE.keys()) - LINK_FIELDS
    assert vars(parse("")) == vars(EngineArgs())


def test_the_defaults_are_llms_and_a_script_can_compute_with_them():
    args = EngineArgs("m")
    assert (args.tensor_parallel_size, args.dtype, args.enforce_eager, args.max_model_len) == (1, "auto", False, None)
    assert values_of(**vars(args)) == values_of(**dataclasses.asdict(args)) == values_of("m")


def test_a_default_yields_to_a_variable_and_to_another_name_of_its_setting(monkeypatch):
    monkeypatch.setenv("OCTAVO_MAX_NUM_SEQS", "7")
    assert values_of(**vars(EngineArgs("m")))["max_num_seqs"] == 7
    assert values_of(**vars(parse("")))["max_num_seqs"] == 7
    assert values_of(**vars(EngineArgs("m", max_num_seqs=256)))["max_num_seqs"] == 256
    assert values_of(**vars(EngineArgs("m", device_memory_utilization=0.5)))["gpu_memory_utilization"] == 0.5


def test_they_can_be_changed_and_sent_to_another_process_and_show_no_secret():
    args = AsyncEngineArgs(model="m", hf_token="hush", swap_space=4)
    args.max_model_len = 32
    copy = pickle.loads(pickle.dumps(dataclasses.replace(args, seed=3)))
    assert values_of(**vars(copy)) == values_of("m", hf_token="hush", max_model_len=32, seed=3)
    assert "max_model_len=32" in repr(copy)
    assert "hush" not in repr(copy)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs("m", max_model_length=5)
    with pytest.raises(StartupError, match="does not support vLLM's --pipeline-parallel-size 2"):
        values_of(**vars(parse("-pp 2")))
    with pytest.raises(StartupError, match="--max-num-seqs many"):
        values_of(**vars(parse("--max-num-seqs many")))


def test_a_command_line_takes_vllms_spellings():
    args = parse("""--model 135 --revision=1234 --max_model_len 2k -dp 2 --gpu_memory_utilization=0.5 -O3 -cc.mode 3
        --no_enable_prefix_caching --hf_overrides.rope_scaling.factor 4 --hf-overrides '{"head_dim": 8}'
        --served-model-name a_b 2 --trust-remote-code""")
    assert (args.data_parallel_size, args.gpu_memory_utilization, args.compilation_config) == (2, 0.5, {"mode": 3})
    assert values_of(**vars(args)) == values_of(
        "135",
        revision="1234",
        max_model_len=2000,
        data_parallel_size=2,
        gpu_memory_utilization=0.5,
        enable_prefix_caching=False,
        hf_overrides={"head_dim": 8, "rope_scaling": {"factor": 4}},
        served_model_name=["a_b", "2"],
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--hf-overrides.head_dim", "needs a value"),
        ("--max-num-seqs.a 1", "it must be a JSON object"),
        ("--no_such_flag", "unrecognized arguments: --no_such_flag"),
    ],
)
def test_a_bad_command_line_is_argparses_error(line, message, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert message in capsys.readouterr().err


def test_a_scripts_own_flags_stay_its_own():
    parser = FlexibleArgumentParser()
    parser.add_argument("-n", "--num_rows", type=int)
    parser.add_argument("--seed", type=int, default=5)
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("words", nargs="*")
    parser.set_defaults(model="m", enforce_eager=True)
    args = parser.parse_args(shlex.split("-n 2 --num_rows 3 -- --max_model_len"))
    assert (args.num_rows, args.words) == (3, ["--max_model_len"])
    assert EngineArgs.from_cli_args(args) == EngineArgs("m", enforce_eager=True, seed=5, device="cpu")


def test_argparses_own_parser_will_do_and_its_help_lists_only_our_flags():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert parser.parse_args(["--max-num-seqs", "3"]).max_num_seqs == 3
    assert "--max-num-seqs" in parser.format_help()
    assert "--swap-space" not in parser.format_help()


def test_a_long_vector_is_printed_in_part(capsys):
    print_embeddings([0.5] * 9)
    print_embeddings([1.0, 2.0], prefix="Short")
    assert capsys.readouterr().out == "Embeddings: [0.5, 0.5, 0.5, 0.5, ...] (size=9)\nShort: [1.0, 2.0] (size=2)\n"


def test_reading_a_command_line_needs_no_heavy_library():
    script = """
import sys
import octavo
assert "pydantic" not in sys.modules
from octavo.distributed import cleanup_dist_env_and_memory
from octavo.engine.arg_utils import EngineArgs
from octavo.utils import FlexibleArgumentParser
EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([])
print(sorted({"torch", "transformers", "grpc"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
