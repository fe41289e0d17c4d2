"""One client asks running servers for real text: `python -m benchmarks.speculation NAME=URL NAME=URL ...`.

The first server is set against each other. docs/performance.md has the method.
"""

import argparse
import json
import statistics
import time
import uuid
from functools import partial

import requests

from benchmarks.common import in_turn

EDITS = [
    """Fix the spelling in this text and return the whole text:

The harbour was quiet when the ferry arrived. A few gulls circled above the empty stalls, and the smell of rope and \
diesel hung over the quay. By the time the last pasenger had walked up the hill, the shops had opened their shutters \
and the first vans were unloading bread, milk and newspapers outside the old customs house.""",
    """Rename the variable `t` to `total` in this code and return the whole function:

def order_price(items, discount):
    t = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("the quantity must be positive")
        t += item["price"] * item["quantity"]
    if discount > 0:
        t -= t * discount
    return round(t, 2)""",
    """Replace Tuesday with Thursday in this notice and return the whole notice:

The library will be closed on Tuesday while the heating is repaired. Books that are due on Tuesday may be returned \
the next day without a fine. The reading group will meet in the town hall instead, at the usual time, and the \
children's story hour is cancelled. We are sorry for the trouble and thank you for your patience.""",
]
# A tool's name, its parameters, and what the user wants.
CALLS = [
    (
        "send_email",
        ["to", "body"],
        'Send this to ines@example.org, word for word: "The delivery of oak boards has been put back by a week, since '
        "the sawmill lost power in the storm. We can fit the stairs first and do the floor afterwards, if that suits "
        'you. Please tell us before Friday, so that we can book the van."',
    ),
    (
        "run_sql",
        ["query"],
        "Run this query as it is: SELECT c.name, SUM(o.amount) AS spent FROM customers c JOIN orders o ON "
        "o.customer_id = c.id WHERE o.placed_at >= '2024-01-01' AND o.status <> 'cancelled' GROUP BY c.name "
        "HAVING SUM(o.amount) > 500 ORDER BY spent DESC LIMIT 20",
    ),
    (
        "create_ticket",
        ["title", "description"],
        'Open a ticket with the title "Printer on the third floor jams" and this description: "Every job of more than '
        "ten pages stops at the second tray. Opening and closing the side door clears it for a few sheets. It began "
        'after the toner was changed on Monday, and the other printers take the same paper without trouble."',
    ),
]
QUESTIONS = [
    "Why is the sky blue? Explain it to a child.",
    "Give me advice for my first week in a new job.",
    "Write a Python function that merges two sorted lists, with a docstring.",
]


def _object(properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _call(name, parameters, wish):
    """As a schema, since SmolLM2's template takes no tools, and each server would word its own prompt for them."""
    arguments = _object({parameter: {"type": "string"} for parameter in parameters})
    schema = _object({"name": {"const": name}, "arguments": arguments})
    example = json.dumps({"name": name, "arguments": dict.fromkeys(parameters, "...")})
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}}
    return f"Answer with a tool call of the form {example}\n\n{wish}", fields | {"temperature": 0.2}


WORKLOADS = {
    "edits": [(text, {"temperature": 0.2}) for text in EDITS],
    "tools": [_call(*call) for call in CALLS],
    "questions": [(text, {"temperature": 0.7, "max_tokens": 96}) for text in QUESTIONS],
}


def ask(url, text, fields):
    """The answer, and its tokens a second with the prompt's time counted."""
    model = requests.get(f"{url}/v1/models", timeout=60).json()["data"][0]["id"]
    messages = [{"role": "user", "content": text}]
    body = {"model": model, "messages": messages, "max_tokens": 128, "seed": 0, "top_k": 40, "top_p": 0.95, "min_p": 0}
    uncached = {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}  # vLLM's way, and llama.cpp's
    start = time.perf_counter()
    reply = requests.post(f"{url}/v1/chat/completions", json=body | uncached | fields, timeout=600)
    seconds = time.perf_counter() - start
    reply.raise_for_status()
    return reply.json()["choices"][0]["message"]["content"], reply.json()["usage"]["completion_tokens"] / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    urls = dict(server.split("=", 1) for server in arguments.servers)
    first, *others = urls
    in_turn(urls, partial(ask, text="Hello", fields=WORKLOADS["tools"][0][1] | {"max_tokens": 4}))
    for name in arguments.workloads:
        ratios = {server: [] for server in others}
        own_speeds = []
        differing = set()
        for text, fields in WORKLOADS[name]:
            speeds = {server: [] for server in urls}
            for _ in range(arguments.rounds):
                found = in_turn(urls, partial(ask, text=text, fields=fields))
                differing |= {server for server in others if found[server][0] != found[first][0]}
                for server, (_, speed) in found.items():
                    speeds[server].append(speed)
            own_speeds.append(statistics.median(speeds[first]))
            for server in others:
                ratios[server].append(own_speeds[-1] / statistics.median(speeds[server]))
        print(f"{name}: {first} gives {', '.join(f'{speed:.1f}' for speed in own_speeds)} tokens a second")
        for server, found in ratios.items():
            each = ", ".join(f"{ratio:.2f}" for ratio in found)
            text = "other" if server in differing else "the same"
            print(f"  {statistics.geometric_mean(found):.2f}x {server} ({each}), which wrote {text} text", flush=True)


if __name__ == "__main__":
    main()
