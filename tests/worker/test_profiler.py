"""The bound on a trace's size."""

import json

from octavo_worker.commands import profiler


def test_a_trace_that_is_too_large_loses_its_latest_events(monkeypatch):
    monkeypatch.setattr(profiler, "MAX_TRACE_BYTES", 2000)
    steps = [{"ph": "X", "name": "step", "ts": 10 * index, "dur": 9} for index in range(100)]
    from_torch = json.dumps({"baseTimeNanoseconds": 5000, "traceEvents": steps}).encode()
    kernels = [("linear", 6000 + 10_000 * index, 8000 + 10_000 * index) for index in range(100)]
    written = profiler._completed(from_torch, kernels)
    assert 1800 < len(written) <= 2000
    name, *events = json.loads(written)["traceEvents"]
    assert name["args"] == {"name": "CPU kernels"}
    assert [event["ts"] for event in events] == [10 * index + late for index in range(100) for late in (0, 1)][
        : len(events)
    ]
