"""The scheduler and the cache manager under random arrivals, aborts and small pools, with steps in flight."""

from collections import Counter, deque
from itertools import cycle, product
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import event, given, settings
from hypothesis import strategies as st

from octavo_engine.cache.snapshots import StateGroup
from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import CacheSpec, Capacity, Image, Sampling, StepResult
from tests.support.outputs import each_output

MAX_LENGTH, STOP = 24, 6
RUN = 2  # of an image, which begins at any token 2


def next_token(tokens):
    return hash(tuple(tokens)) % 7


class StandInWorker:
    """Each cache slot holds its group and the whole prefix that it came from, so a wrong block cannot go unnoticed."""

    def __init__(self, capacity, postponing):
        self.capacity, self.rows, self.slots = capacity, {}, {}
        self.groups = capacity.groups
        self.states = {}  # by block: the tokens that it has taken in, and which part of the state it is
        self.postpones = cycle(postponing)
        self.host, self.disk, self.transfers = {}, {}, deque()
        self.disk_works = cycle([True] * 6 + [False])

    def take_out(self, block):
        return [self.slots.get((block, offset)) for offset in range(self.capacity.block_size)], self.states.get(block)

    def put_in(self, block, content):
        slots, self.states[block] = content
        self.slots |= {(block, offset): slot for offset, slot in enumerate(slots)}

    def copy(self, step):
        """The disk ends two transfers in a step, late, and some of them badly."""
        ending = [self.transfers.popleft() for _ in range(min(len(self.transfers), 2))]
        for copy in step.copies:
            assert copy.slot < self.capacity.host_blocks
            if copy.kind == "save":
                self.host[copy.slot] = self.take_out(copy.block)
            elif copy.kind == "restore":
                self.put_in(copy.block, self.host[copy.slot])
            else:
                self.transfers.append(copy)
        copied = {copy.id: next(self.disk_works) for copy in ending}
        for copy in ending:
            if copied[copy.id] and copy.kind == "write":
                self.disk[copy.key] = self.host[copy.slot]
            elif copied[copy.id]:
                self.put_in(copy.block, self.disk[copy.key])
        return copied

    def slot(self, row, group, position):
        return row.tables[group][position // self.capacity.block_size], position % self.capacity.block_size

    def visible(self, group, start, end):
        """The positions that the kernels read for the tokens from `start` to `end`."""
        spec = self.groups[group]
        return range(max(start + 1 - spec.window, 0) // spec.span * spec.span if spec.window else 0, end)

    def execute(self, step):
        for request_id in step.released:
            del self.rows[request_id]
        for new in step.new:
            assert new.id not in self.rows
            tables = [list(blocks) for blocks in new.blocks]
            self.rows[new.id] = SimpleNamespace(tokens=list(new.tokens), computed=new.computed, tables=tables, new=new)
        for request_id, new_blocks in step.new_blocks.items():
            for table, blocks in zip(self.rows[request_id].tables, new_blocks, strict=True):
                table += blocks
        assert len(self.rows) <= self.capacity.max_num_seqs
        assert all(step.counts.values()) and sum(step.counts.values()) <= self.capacity.max_num_batched_tokens
        assert step.counts or self.capacity.host_blocks
        assert len({row.new.adapter for row in self.rows.values()} - {0}) <= self.capacity.max_adapters
        for request_id, count in step.counts.items() if self.capacity.longest_run else ():
            row = self.rows[request_id]
            assert not any(0 < row.computed + count - image.starts[0] < RUN for image in row.new.images)
        copied = self.copy(step)
        self.write(step)
        if self.capacity.state_blocks:
            self.recur(step)
        result = self.read(step)
        result.copied = copied
        return result

    def write(self, step):
        written = set()
        arrivals = {new.id for new in step.new}
        for (request_id, count), group in product(step.counts.items(), range(len(self.groups))):
            row = self.rows[request_id]
            assert row.computed + count <= len(row.tokens)
            # Only a request that arrives in this very step may share a block that is still being filled.
            others = [self.rows[other] for other in self.rows.keys() - arrivals - {request_id}]
            theirs = {self.slot(o, group, at)[0] for o in others for at in self.visible(group, o.computed, o.computed)}
            for position in range(row.computed, row.computed + count):
                block, _ = slot = self.slot(row, group, position)
                content = group, row.tokens[: position + 1]
                assert 0 <= block < self.capacity.num_blocks * len(self.groups)
                is_a_new_try = position == getattr(row, "postponed", None)
                assert block not in theirs or (is_a_new_try and self.slots[slot] == content)
                assert slot not in written
                written.add(slot)
                self.slots[slot] = content
                self.states.pop(block, None)

    def recur(self, step):
        """No block that one request reads or writes may be written for another, since they run in any order."""
        restores = {snapshot.request_id: snapshot.blocks for snapshot in step.restores}
        writes = [(snapshot.request_id, snapshot.position, snapshot.blocks) for snapshot in step.snapshots]
        for request_id, count in step.counts.items():
            row = self.rows[request_id]
            absorbed = row.computed + (getattr(row, "postponed", None) == row.computed)
            for part, block in enumerate(restores.get(request_id, row.tables[-1]) if absorbed else ()):
                assert self.states[block] == (row.tokens[:absorbed], part)
            assert len(row.tables[-1]) == self.capacity.state_blocks
            writes.append((request_id, row.computed + count, row.tables[-1]))
        written = [block for _, _, blocks in writes for block in blocks]
        assert len({*written}) == len(written)
        assert not {*written} & {block for blocks in restores.values() for block in blocks}
        for request_id, position, blocks in writes:
            row = self.rows[request_id]
            assert row.computed < position <= row.computed + step.counts[request_id]
            for part, block in enumerate(blocks):
                self.states[block] = row.tokens[:position], part
                self.slots |= {(block, offset): None for offset in range(self.capacity.block_size)}

    def read(self, step):
        result = StepResult()
        for request_id, count in step.counts.items():
            row = self.rows[request_id]
            for group in range(len(self.groups)):
                for position in self.visible(group, row.computed, row.computed + count):
                    assert self.slots[self.slot(row, group, position)] == (group, row.tokens[: position + 1])
            row.computed += count
            if row.computed < len(row.tokens):
                continue
            if next(self.postpones):
                row.computed -= 1
                row.postponed = row.computed
                result.postponed.append(request_id)
            else:
                row.tokens.append(next_token(row.tokens))
                result.ids.append(request_id)
                result.tokens.append(row.tokens[-1])
        return result


def expected_output(prompt, max_tokens, stops):
    output = []
    while len(output) < max_tokens and not set(output) & set(stops):
        output.append(next_token(prompt + output))
    return output


def check_references(scheduler, being_read):
    tables = [table for request in scheduler.requests.values() for table in request.tables]
    held = Counter(block for table in tables for block in table.held) + Counter(being_read)
    pool = scheduler.cache.pool
    assert [pool.references(block) for block in range(pool.size)] == [held[block] for block in range(pool.size)]
    assert pool.num_free == pool.size - len(held)


windows = st.builds(CacheSpec, window=st.integers(1, 6), span=st.sampled_from([1, 2, 4]))
layouts = st.one_of(
    st.just([CacheSpec()]), st.lists(st.one_of(st.just(CacheSpec()), windows, windows), min_size=1, max_size=3)
)


@st.composite
def capacities(draw):
    block_size = draw(st.sampled_from([1, 2, 4]))
    groups = draw(layouts)
    state_blocks = draw(st.sampled_from([0, 0, 1, 2]))
    alone = [group.most_blocks(MAX_LENGTH, block_size) for group in groups]
    budget = draw(st.sampled_from([1, 3, 8, 64]))
    has_room_for_runs = budget > 6 + RUN - 1 and all(group.span >= RUN for group in groups if group.window)
    host_blocks, disk_blocks = draw(st.sampled_from([(0, 0), (0, 0), (40, 0), (4, 0), (2, 9), (8, 90)]))
    return Capacity(
        host_blocks=host_blocks,
        disk_blocks=disk_blocks,
        fetched_blocks=draw(st.sampled_from([1, 3, 50])),
        longest_run=RUN if has_room_for_runs and not state_blocks else 0,
        max_adapters=draw(st.integers(1, 2)),
        num_blocks=-(-(sum(alone) + 2 * state_blocks) // len(alone)) + draw(st.sampled_from([0, 1, 3, 20])),
        block_size=block_size,
        max_model_len=MAX_LENGTH,
        max_num_seqs=draw(st.integers(1, 6)),
        max_num_batched_tokens=budget,
        groups=tuple(groups),
        state_blocks=state_blocks,
    )


# A run of zeros and then a short tail: prompts often share a prefix.
prompts = st.builds(
    lambda n, tail: [0] * n + tail, st.integers(0, 9), st.lists(st.integers(0, 2), min_size=1, max_size=4)
)
owners = st.sampled_from([("", None), ("", None), ("", "x"), ("", "y"), ("t", None), ("t", "z")])  # tenant and call
arrivals = st.tuples(st.just("add"), prompts, st.sampled_from([1, 2, 7, 11]), st.sampled_from([[], [], [STOP]]), owners)
actions = st.one_of(
    arrivals, arrivals, st.tuples(st.just("abort"), st.integers(0, 9)), st.tuples(st.just("run"), st.integers(1, 6))
)
postponings = st.sampled_from([[False], [False], [False, True, True, False, False]])


@patch.object(StateGroup, "least_gain", 1)
@settings(max_examples=1000)
@given(capacities(), st.booleans(), st.integers(1, 3), postponings, st.lists(actions, min_size=8, max_size=30))
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(capacity, prefix_caching, depth, postponing, script):
    scheduler, worker, in_flight = Scheduler(capacity, prefix_caching), StandInWorker(capacity, postponing), deque()
    expected, received, finished, aborted = [], [], set(), set()

    def dispatch():
        while len(in_flight) < depth and (step := scheduler.schedule()):
            in_flight.append(step)
            if any(request.cached_tokens is not None for request in scheduler.waiting):
                event("preempted")
            if any(new.computed for new in step.new):
                event("cache hit")
            if step.restores:
                event("from a snapshot")
            if any(table.first for request in scheduler.running for table in request.tables):
                event("window trimmed")
            for copy in step.copies:
                event(copy.kind)
        under_way = [*worker.transfers, *(copy for step in in_flight for copy in step.copies)]
        check_references(scheduler, being_read=[copy.block for copy in under_way if copy.kind == "read"])

    def run(steps):
        for _ in range(steps):
            for output in each_output(scheduler.update(worker.execute(in_flight.popleft()))) if in_flight else ():
                assert output.request_id not in finished | aborted
                received[output.request_id].append(output.token)
                finished.update([output.request_id] if output.finish_reason else [])
            dispatch()
            if not in_flight:
                return

    for action, *arguments in script:
        if action == "add":
            prompt, max_tokens, stops, (tenant, call) = arguments
            length = len(prompt)
            fields = {"sampling": Sampling(stop_tokens=stops), "tenant": tenant, "call": call}
            fields["adapter"] = [0, 0, 1, 2, 3][(length + max_tokens) % 5]
            if 2 in prompt[:-1]:
                fields["images"] = [Image(id=1, starts=[prompt.index(2)], run_length=RUN, columns=0)]
            scheduler.add(Request(len(expected), list(prompt), length, length + max_tokens, **fields))
            expected.append(expected_output(prompt, max_tokens, stops))
            received.append([])
        elif action == "abort" and arguments[0] < len(expected):
            scheduler.abort(arguments[0])
            aborted.add(arguments[0])
        elif action == "run":
            run(*arguments)
        dispatch()
    run(5000)

    assert finished | aborted == set(range(len(expected)))
    for request_id, (wanted, got) in enumerate(zip(expected, received, strict=True)):
        assert got == (wanted if request_id in finished else wanted[: len(got)])
    assert not (scheduler.requests or scheduler.running or scheduler.waiting or in_flight)
    assert scheduler.cache.pool.num_free == scheduler.cache.pool.size
