"""A launch script that worked with the release still works. Nothing is forked here: each process starts cold."""

import subprocess
import sys

import psutil

from checks.compat.client import Client
from checks.compat.processes import free_port, wait_until
from checks.compat.trees import PATIENCE, Tree, models, on_both, tree
from checks.compat.workload import SAMPLING, TEXT, answer, assert_same

# Short forms, underscores, suffixes and vLLM's names for values.
SPELLINGS = ["-tp", "2", "--max_model_len", "auto", "--dtype", "float", "--kv-cache-memory-bytes", "16M"]


def test_a_vllm_launch_script_on_two_ranks(tmp_path):
    vllm_flags = tree("old").ask("list_vllm_flags.py")
    config = tmp_path / "config.yaml"
    config.write_text(f"device: cpu\nstall-timeout: {PATIENCE}\nserved_model_name: [tiny]\n")

    def serve(side: Tree) -> dict:
        client = Client(free_port())
        witness = tmp_path / f"{side.name}.imports"
        command = [sys.executable, "-P", "-m", "octavo.entrypoints.openai.api_server", "--config", config]
        command += ["--model", models() / "llama", *SPELLINGS, *vllm_flags]
        environment = side.environment(OCTAVO_PORT=str(client.port), COMPAT_WITNESS=str(witness))
        with subprocess.Popen(command, env=environment) as server:
            try:
                wait_until(lambda: server.poll() is not None or client.is_healthy())
                assert server.poll() is None, f"the {side.name} tree did not start"
                answers = answer(client, {name: body | {"model": "tiny"} for name, body in (SAMPLING | TEXT).items()})
                children = {child.pid for child in psutil.Process(server.pid).children(recursive=True)}
            finally:
                server.terminate()
        # The gateway, the engine and both ranks ran this tree, and no other.
        imports = [line.split(" ", maxsplit=1) for line in witness.read_text().splitlines()]
        assert len(children & {int(pid) for pid, _ in imports}) == 4
        assert {source for _, source in imports} <= set(side.sources)
        return answers

    assert_same(*on_both(serve))


def test_a_process_cannot_import_the_other_tree():
    environment = tree("old").environment(COMPAT_SOURCES=tree("new").environment()["COMPAT_SOURCES"])
    result = subprocess.run([sys.executable, "-c", "import octavo"], env=environment, capture_output=True, text=True)
    assert "in the wrong tree" in result.stderr
