"""What we add to Jinja's sandbox: bounds on a rendering's input, time and output, and llama.cpp's extensions.

Published templates need the bounds: Gemma 4's takes time quadratic in the messages, and Mistral's writes the tools
again for each message that equals the last. So a template is compiled again with a check in each loop, macro and
output.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from octavo_api.errors import InvalidRequestError
from octavo_api.threads import check_wanted

# In what a request gives a template. One `tojson` of that holds the interpreter, and cannot be stopped.
MAX_VALUES = 1 << 19
MAX_CHARACTERS = 1 << 24
MAX_WRITTEN = 1 << 25  # characters
_SECONDS = 10  # of this thread's CPU time, so that a busy machine refuses nothing more
_SHORT_CHAT = 8192  # values and characters: such a chat may be rendered on the event loop
_SHORT_CHAT_SECONDS = 0.25
_WHOLE = "with the tools and template variables, they have"
_CHANGES = ("append", "pop")  # each adds one item at most, so the bound on a rendering's time bounds a list too


class OverBudgetError(Exception):
    """A rendering takes too long, or writes too much."""


@dataclass
class _Budget:
    seconds: float
    deadline: float
    written: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


def checked_size(*values: object) -> int:
    """The JSON values and characters in them. Indentation counts too, since a template may write it."""
    num_values = 0
    num_characters = 0
    level = list(values)
    depth = 0
    while level:
        num_values += len(level)
        if num_values > MAX_VALUES:
            raise InvalidRequestError("messages", f"{_WHOLE} more than {MAX_VALUES} JSON values")
        below: list[object] = []
        for item in level:
            num_characters += depth
            if isinstance(item, str):
                num_characters += len(item)
            elif isinstance(item, Mapping):
                num_characters += sum(len(str(key)) for key in item)
                below += item.values()
            elif isinstance(item, list | tuple):
                below += item
        if num_characters > MAX_CHARACTERS:
            raise InvalidRequestError("messages", f"{_WHOLE} more than {MAX_CHARACTERS} characters")
        level = below
        depth += 1
    return num_values + num_characters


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
    tree = _with_extensions(environment.parse(source), environment)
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


class _OwnList(list[Any]):
    """A template made it in this rendering, so changing it changes nothing else."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Filter:
        self.generic_visit(node)
        return _filtered(node, "own_list")


def _with_extensions(tree: nodes.Template, environment: SandboxedEnvironment) -> nodes.Template:
    """In llama.cpp a template may append to its own lists and pop from them, and give `tojson` the result of `map`."""
    to_json = environment.filters["tojson"]

    def iterators_to_json(value: Any, *args: Any, **options: Any) -> Any:
        return to_json(list(value) if isinstance(value, Iterator) else value, *args, **options)

    environment.filters["tojson"] = iterators_to_json
    # Hermes 3's asks this of a type that it does not know, such as `null`, and would recurse on its letters for ever.
    for test in tree.find_all(nodes.Test):
        if test.name == "iterable" and isinstance(test.node, nodes.Getattr) and test.node.attr == "type":
            test.name = "iterable_type"
    environment.tests["iterable_type"] = lambda value: isinstance(value, Iterable) and not isinstance(value, str)
    if any(node.attr in _CHANGES for node in tree.find_all(nodes.Getattr)):
        is_safe = environment.is_safe_attribute

        def is_safe_or_own(obj: Any, attr: str, value: Any) -> bool:
            return (isinstance(obj, _OwnList) and attr in _CHANGES) or is_safe(obj, attr, value)

        environment.is_safe_attribute = is_safe_or_own  # type: ignore[method-assign]
        # With the context, or else Jinja would make the list once, while compiling.
        environment.filters["own_list"] = pass_context(lambda _, items: _OwnList(items))
        _OwnLists().visit(tree)
    return tree
