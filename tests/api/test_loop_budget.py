import asyncio
import json
import time

from hypothesis import given
from hypothesis import strategies as st

from octavo_api import json_size, loop_budget
from octavo_api.http import json_pieces
from octavo_api.loop_budget import yield_if_busy
from octavo_api.text.tokenization.detokenizer import StopStrings


def run_pieces(sizes, cancelled=()):
    """Each piece uses up a round. Gives their places as they ran, with None for each pass of the loop."""
    order = []

    async def piece(place):
        await yield_if_busy(size=sizes[place])
        order.append(place)
        time.sleep(loop_budget._ROUND_SECONDS)

    async def main():
        tasks = [asyncio.create_task(piece(place)) for place in range(len(sizes))]
        await asyncio.sleep(0)
        for place in cancelled:
            tasks[place].cancel()
        while not all(task.done() for task in tasks):
            order.append(None)
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(main(), 30))
    return order


def test_work_that_comes_at_once_does_not_pile_up_in_one_pass_of_the_loop():
    order = run_pieces([5] * 6)
    places = [index for index, place in enumerate(order) if place is not None]
    assert [order[index] for index in places] == list(range(6))
    assert all(order[index + 1 : index + 3] == [None, None] for index in places[:-1])


def test_the_smallest_and_the_oldest_alternate():
    order = run_pieces([9, 9, 9, 9, 1, 1])
    assert [place for place in order if place is not None] == [0, 4, 1, 5, 2, 3]


def test_work_that_is_cancelled_holds_up_no_other():
    order = run_pieces([1] * 4, cancelled=[1, 2])
    assert [place for place in order if place is not None] == [0, 3]


texts = st.text('a"\\,:[{ é', max_size=6)
values = st.recursive(texts | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


def values_in(value):
    """One for each comma, and eight for each list, object and key."""
    if isinstance(value, dict):
        return values_in(list(value.values())) + 8 * len(value)
    if isinstance(value, list):
        return 8 + max(len(value) - 1, 0) + sum(map(values_in, value))
    return 0


@given(values, st.integers(1, 7))
def test_values_are_counted_outside_strings_wherever_the_slices_end(value, slice_bytes):
    usual = json_size._SLICE_BYTES
    json_size._SLICE_BYTES = slice_bytes
    try:
        assert asyncio.run(json_size.count_values(json.dumps(value).encode())) == values_in(value)
    finally:
        json_size._SLICE_BYTES = usual


def test_a_reply_in_pieces_is_the_same_json_and_is_made_as_it_is_read():
    made = []

    def rows():
        for index in range(50_000):
            made.append(index)
            yield {"row": index}

    async def choices():
        yield {"rows": rows(), "none": iter(()), "empty": {}}
        yield {"ids": list(range(20_000))}

    async def main():
        pieces = json_pieces.encode_in_pieces({"choices": choices(), "é": None})
        first = await anext(pieces)
        assert 0 < len(made) < 10_000
        return first + b"".join([piece async for piece in pieces])

    first = {"rows": [{"row": index} for index in range(50_000)], "none": [], "empty": {}}
    assert json.loads(asyncio.run(main())) == {"choices": [first, {"ids": list(range(20_000))}], "é": None}


def test_a_long_beginning_of_a_stop_string_is_let_go_in_slices_and_none_is_missed():
    stops = StopStrings(["a" * 4000 + "b", "cd"], include_stop=False)
    assert stops.add("a" * 4000) == ""
    released = stops.add("c")
    assert 0 < len(released) < 100
    assert released + stops.add("d") == "a" * 4000
    assert stops.matched == "cd"
