"""Bounds the time and the text of one rendering, which Jinja's sandbox does not.

Published templates need it: Gemma 4's takes time quadratic in the messages, and Mistral's writes the tools again for
each message that equals the last. So a template is compiled again with a check in each loop, macro and output.
"""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes, pass_context

from octavo_api.text import template_dialect
from octavo_api.threads import check_wanted

MAX_WRITTEN = 1 << 25  # characters
_SECONDS = 10  # of this thread's CPU time, so that a busy machine refuses nothing more
_SHORT_CHAT = 8192  # values and characters: such a chat may be rendered on the event loop
_SHORT_CHAT_SECONDS = 0.25


class OverBudgetError(Exception):
    """Not a TemplateError, after which the conversation would be tried in another form."""


@dataclass
class _Budget:
    seconds: float
    deadline: float
    written: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextlib.contextmanager
def metered(source: str, size: int) -> Iterator[None]:
    """For this thread's renderings of the template, on a chat of this size."""
    install(source)
    seconds = _SHORT_CHAT_SECONDS if size <= _SHORT_CHAT else _SECONDS
    token = _budget.set(_Budget(seconds=seconds, deadline=time.thread_time() + seconds))
    try:
        yield
    finally:
        _budget.reset(token)


def install(source: str) -> None:
    """transformers takes only a template's source, so the checks go into the compiled form that it caches."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    if getattr(template, "is_metered", False):
        return
    environment = template.environment
    environment.filters |= {"check_time": _check_time, "count_written": _count_written}
    tree = template_dialect.widened(environment.parse(source), environment)
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Output))):
        if isinstance(node, nodes.Output):
            node.nodes = [_filtered(child, "count_written") for child in node.nodes]
        elif isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "check_time")).set_lineno(node.lineno))
        # A loop's filter may skip the body for ever, if it appends to the list.
        if isinstance(node, nodes.For) and isinstance(node.test, nodes.Expr):
            node.test = _filtered(node.test, "check_time")
    template.root_render_func = environment.from_string(tree.set_environment(environment)).root_render_func
    template.is_metered = True


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@pass_context  # or else Jinja would run it once, while compiling
def _check_time(_context: object, value: Any) -> Any:
    check_wanted()
    budget = _budget.get()
    if budget and time.thread_time() > budget.deadline:
        raise OverBudgetError(f"it takes more than the {budget.seconds:g} s allowed for a request of this size")
    return value


@pass_context
def _count_written(_context: object, value: Any) -> Any:
    if budget := _budget.get():
        budget.written += len(str(value))
        if budget.written > MAX_WRITTEN:
            raise OverBudgetError(f"it writes more than {MAX_WRITTEN} characters")
    return value
