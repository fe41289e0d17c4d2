"""`--help`, and the hints for a flag that a command lacks."""

import re
import shlex

import pytest

from octavo import _flags
from octavo._cli import COMMANDS, main
from octavo._flags.fields import flag
from octavo._flags.vllm_bench import BENCH
from octavo._flags.vllm_serve import SERVE, SHORT_FLAGS
from octavo_runtime.errors import StartupError

VLLMS_OWN = {"serve": SERVE, "bench": BENCH}
EVERY_NAME = sorted({name for command in COMMANDS.values() for name in command.settings.model_fields})


def parse(name, arguments):
    return _flags.from_arguments(COMMANDS[name].settings, name, "", arguments, COMMANDS[name].hidden)


def page(name, capsys):
    with pytest.raises(SystemExit):
        parse(name, [*name.split()[1:], "--help"])
    return capsys.readouterr().out


def refusal(name, *arguments):
    with pytest.raises(StartupError) as caught:
        parse(name, list(map(str, arguments)))
    return str(caught.value)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_placeholders_and_examples_that_are_accepted(name, capsys, monkeypatch):
    monkeypatch.setenv("OCTAVO_LINK_SECRET", "s" * 32)
    flags, _, examples = page(name, capsys).partition("\nExamples:\n")
    assert not re.search(r" VALUE\b", flags)
    lines = re.findall(r"^ +octavo \S+(.*)", examples, flags=re.MULTILINE)
    assert lines
    for line in lines:
        parse(name, shlex.split(line))


def test_a_placeholder_says_what_to_give(capsys):
    shown = page("serve", capsys)
    for entry in (
        "--port PORT",
        "--models MODEL [MODEL ...]",
        "--max-model-len TOKENS",
        "--hf-overrides JSON",
        "--hold-timeout SECONDS",
    ):
        assert entry in shown
    for entry in ("--api-key KEY [KEY ...]", "--ssl-certfile FILE", "--max-num-seqs N", "--download-dir DIR"):
        assert entry in shown


def test_the_first_page_has_examples(capsys):
    main(["--help"])
    assert re.search(r"Examples:\n.*\n +octavo serve \S+\n", capsys.readouterr().out)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_hint_names_only_the_commands_own_flags(name, capsys, tmp_path):
    own = {
        *re.findall(r"(?:^ |,) (--[\w-]+)", page(name, capsys), flags=re.MULTILINE),
        *map(flag, VLLMS_OWN.get(name, ())),
    }
    near_misses = [f"{each}x" for each in (*EVERY_NAME, *list(SERVE)[::8], "spec_token", "max_token")]
    typed = [*map(flag, near_misses), "--data", "--spec", "--kv", *(f"-{short}" for short in SHORT_FLAGS)]
    (config := tmp_path / "config.yaml").write_text("\n".join(f"{each}: 1" for each in near_misses))
    hints = re.findall(r"did you mean (.*?)\?", refusal(name, *typed, "--config", config))
    named = {"--" + word.lstrip("-") for hint in hints for word in re.sub(r".*\((.*)\)", r"\1", hint).split(" or ")}
    assert len(named) > 5
    own |= {"--dp", "--tp"}  # its short flags, with a dash added as above
    assert named - own <= {flag(f"no_{each}") for each in VLLMS_OWN.get(name, ())}


def test_the_start_of_a_flag_of_vllms_will_do_for_every_service():
    assert parse("worker", ["m", "--trust-remote"]).model == "m"
    assert parse("scaler", ["--selector", "a=b", "--trust-remote"]).selector == "a=b"


def test_a_client_takes_no_flag_of_a_servers():
    assert refusal("chat", "--max-token-count", 5) == "unknown argument --max-token-count; did you mean --max-tokens?"
    assert refusal("chat", "--spec-tokens", 5).startswith("unknown argument --spec-tokens")
    assert refusal("bench", "--swap-space", 5) == "unknown argument --swap-space"
    assert refusal("bench", "--random-range-ration", 0).endswith("did you mean --random-range-ratio?")
    assert parse("chat", ["--model", "m"]).model_name == "m"
