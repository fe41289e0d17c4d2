from types import SimpleNamespace


def each_output(outputs):
    """The scheduler's columns as a record for each token."""
    last = {request_id: index for index, request_id in enumerate(outputs.ids)}
    for index, (request_id, token) in enumerate(zip(outputs.ids, outputs.tokens, strict=True)):
        reason = outputs.finished.get(request_id) if last[request_id] == index else None
        yield SimpleNamespace(
            request_id=request_id, token=token, logprobs=outputs.logprobs.get(index), finish_reason=reason
        )
