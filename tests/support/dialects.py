import json


def typed_events(reply):
    """Of a stream whose events have names, which must be their types."""
    assert reply.status_code == 200, reply.text
    name = None
    for line in reply.iter_lines(chunk_size=None):
        field, _, value = line.decode().partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            event = json.loads(value)
            assert event["type"] == name
            yield event
