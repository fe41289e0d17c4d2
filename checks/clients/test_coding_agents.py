"""Codex and opencode, with the settings that the docs give, each read a file through a stand-in model.

An agent and its server share a network namespace that has only loopback. This file is also the program that runs there.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(os.environ.get("OCTAVO_TEST_AGENTS", ROOT / ".venv-clients")) / "node_modules" / ".bin"
CONTEXT = 32768
TEMPLATE = (
    "{{ tools|tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments|tojson }}}</tool_call>{% endfor %}<|im_end|>{% endfor %}'
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


class Agent(NamedTuple):
    arguments: list[str]
    settings_file: str  # within its home
    tool: str
    tool_arguments: dict[str, str]


AGENTS = {
    "codex": Agent(["exec", "--skip-git-repo-check"], ".codex/config.toml", "exec_command", {"cmd": "cat note.txt"}),
    "opencode": Agent(["run"], ".config/opencode/opencode.json", "bash", {"command": "cat note.txt"}),
}


def documented_settings(agent):
    """The block of code that follows the file's name."""
    page = (ROOT / "docs" / "agents.md").read_text()
    return re.search(rf"`~/{re.escape(agent.settings_file)}`.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


def run_beside_a_server(name, folder):
    agent = AGENTS[name]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    flags = "--served-model-name", "MODEL", "--api-key", "KEY", "--cpu-threads", 1, "--kv-cache-memory-bytes", "64M"
    with Server("serve", folder / "model", *flags) as server:
        settings = folder / "home" / agent.settings_file
        settings.parent.mkdir(parents=True)
        settings.write_text(documented_settings(agent).replace("http://127.0.0.1:8000", server.url))
        environment = {"PATH": os.environ["PATH"], "HOME": folder / "home", "OCTAVO_API_KEY": "KEY"}
        environment["OPENCODE_DISABLE_MODELS_FETCH"] = "1"
        command = [PROGRAMS / name, *agent.arguments, "What does note.txt say?"]
        try:
            subprocess.run(
                command, cwd=folder / "work", env=environment, stdin=subprocess.DEVNULL, timeout=240, check=True
            )
        finally:
            print(server.log(), file=sys.stderr)
        assert " refused " not in server.log()


def pytest_generate_tests(metafunc):
    from tests.support.templates import templates_to_try

    templates = templates_to_try({"own": TEMPLATE})
    metafunc.parametrize("template", templates.values(), ids=list(templates))


@pytest.mark.parametrize("name", AGENTS)
def test_a_coding_agent_completes_a_tool_loop(tmp_path, name, template):
    from checks.clients.scripted_model import ANSWER, SECRET, save_scripted_model

    agent = AGENTS[name]
    save_scripted_model(tmp_path / "model", template, agent.tool, agent.tool_arguments, CONTEXT)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text(SECRET)
    inside = [sys.executable, "-m", "checks.clients.test_coding_agents", name, tmp_path]
    ran = subprocess.run(["unshare", "--map-root-user", "--net", *inside], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stdout.strip()) == (0, ANSWER)


if __name__ == "__main__":
    run_beside_a_server(sys.argv[1], Path(sys.argv[2]))
