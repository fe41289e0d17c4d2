"""What templates that were written for llama.cpp's Jinja count on, and transformers' sandbox lacks."""

from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

_CHANGES = ("append", "pop")  # each adds one item at most, so the bound on a rendering's time bounds a list too


class _OwnList(list[Any]):
    """A template made it in this rendering, so changing it changes nothing else."""


class _OwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Filter:
        return nodes.Filter(self.generic_visit(node), "own_list", [], [], None, None, lineno=node.lineno)


def widened(tree: nodes.Template, environment: SandboxedEnvironment) -> nodes.Template:
    """The template may append to its own lists and pop from them, and give `tojson` the result of `map`."""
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
