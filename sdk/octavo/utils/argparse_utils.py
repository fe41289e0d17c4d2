"""A script's own command line, in vLLM's spellings."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from octavo._flags import Report, dotted
from octavo._flags.command_line import FLAG, amendment
from octavo._flags.fields import flag

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It also takes `--max_model_len` for `--max-model-len`, and dotted keys such as `--hf-overrides.head_dim 64`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A script may declare a flag that Octavo's EngineArgs has and vLLM's has not, such as --device.
        options.setdefault("conflict_handler", "resolve")
        super().__init__(*arguments, **options)

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        plain, amendments = self._respelled(iter(sys.argv[1:] if args is None else args))
        parsed, extra = super().parse_known_args(plain, namespace)
        amended = {name.partition(".")[0] for name, _ in amendments}
        wholes = [(name, value) for name, value in vars(parsed).items() if name in amended and value is not None]
        report = Report()
        vars(parsed).update(dotted.joined(wholes + amendments, fields={}, report=report))
        if report.mistakes:
            self.error(report.mistakes[0])
        return parsed, extra

    def _respelled(self, words: Iterator[str]) -> tuple[list[str], list[tuple[str, Any]]]:
        """The words for argparse, and the dotted keys. Unknown flags stay as typed, for a subcommand."""
        plain: list[str] = []
        amendments: list[tuple[str, Any]] = []
        for word in words:
            if word == "--":
                return [*plain, word, *words], amendments
            match = FLAG.fullmatch(word)
            name = match and self._declared_name(match["name"])
            if not (match and name):
                plain.append(word)
            elif not match["keys"]:
                plain.append(name + word.removeprefix(match["name"]))
            elif (text := next(words, None) if match["value"] is None else match["value"]) is None:
                self.error(f"{name}{match['keys']} needs a value")
            else:
                destination = self._option_string_actions[name].dest
                amendments.append(amendment(flag(destination), match["keys"], text, as_typed=False))
        return plain, amendments

    def _declared_name(self, typed: str) -> str | None:
        return next((name for name in (typed, typed.replace("_", "-")) if name in self._option_string_actions), None)
