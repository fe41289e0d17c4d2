"""Loaded by schemathesis. No random name is the served model's, so most bodies would never reach an engine."""

import schemathesis

_MESSAGES = [{"role": "user", "content": "a"}]


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(case.body, dict):
        return
    if isinstance(case.body.get("model"), str):
        del case.body["model"]
    if isinstance(messages := case.body.get("messages"), list):
        case.body["messages"] = _MESSAGES + [_MESSAGES[0] | each for each in messages if isinstance(each, dict)]
        case.body.setdefault("max_tokens", 4)
    if case.body.get("prompt") in ("", []):
        case.body["prompt"] = "a"
    if case.body.get("input") in ("", []):
        case.body["input"] = "a"
