"""`make chaos`: streams must come through faults unchanged, and only poisoned requests may fail."""

import argparse
import tempfile
import time

from octavo_runtime.resources import allow_many_connections
from tests.support import chaos
from tests.support.servers import Server
from tests.support.tiny_models import save_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="Default: a small Llama with random weights.")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--replicas", type=int, default=3)
parser.add_argument("--faults", type=int, default=30)
parser.add_argument("--streams", type=int, default=300, help="Distinct ones, which the clients repeat.")
parser.add_argument("--clients", type=int, default=8)
parser.add_argument("--queue", type=int, default=1000, help="Requests that are sent at once, again and again.")
parser.add_argument("--poison-every", type=float, default=60, help="Seconds between poisoned requests; 0 for none.")
arguments = parser.parse_args()
start = time.monotonic()
allow_many_connections()

with tempfile.TemporaryDirectory() as folder:
    flags = "-dp", arguments.replicas, "--stall-timeout", 3, "--max-model-len", "2k", "--max-num-seqs", 32
    with Server("serve", arguments.model or save_model(folder), *flags, env=chaos.with_bugs(folder)) as server:
        requests = chaos.make_requests(arguments.seed, arguments.streams, max_tokens=80)
        try:
            counts, faults = chaos.run_chaos(
                server,
                requests,
                num_faults=arguments.faults,
                seed=arguments.seed,
                clients=arguments.clients,
                replicas=arguments.replicas,
                queue=arguments.queue,
                poison_every=arguments.poison_every,
            )
        except BaseException:
            print(*[line for line in server.log().splitlines() if " INFO [api]" not in line][-80:], sep="\n")
            raise
        moved = {why: int(server.metric("octavo_requests_moved_total", reason=why)) for why in ("crash", "drain")}
        assert server.metric("octavo_requests_refused_total") == counts["poisoned requests"]
print(f"{dict(counts)}: only the poisoned ones failed, the rest equal their undisturbed runs, and no block is held")
print(f"{faults.total()} faults: {dict(faults)}")
print(f"moves: {moved}; {time.monotonic() - start:.0f} s")
