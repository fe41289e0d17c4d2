"""`make chaos`: streams must come through faults unchanged."""

import argparse
import tempfile
import time

from tests.support import chaos
from tests.support.servers import Server
from tests.support.tiny_models import save_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="Default: a small Llama with random weights.")
for name, default in (("seed", 0), ("streams", 300), ("faults", 30), ("clients", 8)):
    parser.add_argument(f"--{name}", type=int, default=default)
arguments, start = parser.parse_args(), time.monotonic()

with (
    tempfile.TemporaryDirectory() as folder,
    Server("serve", arguments.model or save_model(folder), *chaos.FLAGS, "--max-model-len", "2k") as server,
):
    requests = chaos.make_requests(arguments.seed, arguments.streams, max_tokens=80)
    try:
        streams, faults = chaos.run_chaos(server, requests, arguments.faults, arguments.seed, arguments.clients)
    except AssertionError:
        print(*server.log().splitlines()[-60:], sep="\n")
        raise
    moved = {why: int(server.metric("octavo_requests_moved_total", reason=why)) for why in ("crash", "drain")}
print(f"{streams} streams ({len(requests)} distinct) all equal their undisturbed runs, and no block is held")
print(f"{faults.total()} faults: {dict(faults)}")
print(f"moves: {moved}; {time.monotonic() - start:.0f} s")
