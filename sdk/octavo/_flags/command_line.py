"""A command line. vLLM's spellings are first brought to the one that argparse knows."""

import argparse
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from octavo._flags import dotted
from octavo._flags.fields import Fields, flag, is_list, is_secret, is_switch, shown_default
from octavo._flags.foreign import Table, Takes
from octavo._flags.help import examples, placeholder
from octavo._flags.report import Report, suggestion
from octavo._flags.vllm_serve import SHORT_FLAGS as VLLM_SHORT_FLAGS

_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "input_file": "-i",
    "output_file": "-o",
    "quick": "-q",
}
# These stand for a command of vLLM's, with all its flags. To the others, a flag of vLLM's may be another command's.
_HINT_VLLMS_FLAGS = ("serve", "bench")
FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>\.[^=\s]+)?(?:=(?P<value>.*))?", re.DOTALL)
FOREIGN_OPTIONS: dict[Takes, dict[str, Any]] = {
    Takes.NOTHING: {"action": argparse.BooleanOptionalAction},
    Takes.ONE: {},
    Takes.SEVERAL: {"nargs": "+", "action": "extend"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


class CommandLine:
    def __init__(self, command: str, description: str, topics: Mapping[str, Fields], table: Table) -> None:
        self._fields = {name: field for fields in topics.values() for name, field in fields.items()}
        operand = " MODEL" if "model" in self._fields else " URL" if command.endswith("--url") else ""
        operand += " [MODEL ...]" if "models" in self._fields else ""
        self._parser = _Parser(
            usage=f"octavo {command}{operand} [flags]",
            description=description,
            epilog=examples(command),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if "models" in self._fields:
            self._parser.add_argument("MODEL", nargs="*", help="The same as --model, or with several, as --models.")
        elif "model" in self._fields:
            self._parser.add_argument("MODEL", nargs="?", help="The same as --model.")
        actions = [self._parser.add_argument("--config", metavar="FILE", help="A YAML file of these flags.")]
        for topic, fields in topics.items():
            group = self._parser.add_argument_group(topic)
            actions += [group.add_argument(*spellings(name), **argparse_options(name, fields)) for name in fields]
        listed = {"--help", *(name for action in actions for name in action.option_strings)}
        for name, row in table.items():
            if row.takes is not Takes.AS_OURS:
                options = FOREIGN_OPTIONS[row.takes]
                actions.append(self._parser.add_argument(flag(name), help=argparse.SUPPRESS, **options))
        self._known = {"-h", "--help", *(name for action in actions for name in action.option_strings)}
        self._hinted = self._known if command in _HINT_VLLMS_FLAGS else listed
        self._secret_flags = {flag(name) for name, field in self._fields.items() if is_secret(field)}
        shorts = VLLM_SHORT_FLAGS | {short: name for name, short in _SHORT_FLAGS.items() if name in self._fields}
        self._long_forms = {short: flag(name) for short, name in shorts.items() if flag(name) in self._known}

    def read(self, arguments: Sequence[str], report: Report) -> list[tuple[str, Any]]:
        """Names and values. Dotted names come last, since they amend the others."""
        plain, amendments = self._respelled(iter(arguments), report)
        try:
            parsed, extra = self._parser.parse_known_args(["--help"] if "--help" in plain else plain)
        except argparse.ArgumentError as error:
            report.mistakes.append(str(error))
            return []
        values = vars(parsed)
        model = values.pop("MODEL", None)
        if isinstance(model, list) and len(model) > 1:
            values["models"] = [*model, *values.get("models", ())]
        elif (model := "".join(model or "")) and values.setdefault("model", model) != model:
            report.mistakes.append(f"two models were given: {model} and {values['model']}")
        if extra and any(flag(name) in self._secret_flags for name in values):
            report.mistakes.append("a word belongs to no flag; it is not shown, since it may be part of a secret")
        elif extra:
            report.mistakes.append(f"unknown argument {' '.join(extra)}")
        return [*values.items(), *amendments]

    def _respelled(self, words: Iterator[str], report: Report) -> tuple[list[str], list[tuple[str, Any]]]:
        """The words for argparse, less unknown flags and their values; and the dotted keys."""
        plain: list[str] = []
        amendments: list[tuple[str, Any]] = []
        follows_unknown = False
        for word in words:
            match = FLAG.fullmatch(re.sub(r"^-O(?=[^=.])", "-O=", word))
            if match is None:
                if word == "--":
                    plain += [word, *words]
                elif not follows_unknown:
                    plain.append(word)
                continue
            name = self._long_form(match["name"])
            follows_unknown = False
            if name is None and word[:2] in self._known:  # -qint8
                plain.append(word)
            elif name is None:
                follows_unknown = True
                report.mistakes.append(self._unknown(match["name"], after=plain[-1] if plain else ""))
            elif not match["keys"]:
                plain.append(name if match["value"] is None else f"{name}={match['value']}")
            elif (text := next(words, None) if match["value"] is None else match["value"]) is None:
                report.mistakes.append(f"{name}{match['keys']} needs a value")
            else:
                amendments.append(amendment(name, match["keys"], text, as_typed=name in self._secret_flags))
        return plain, amendments

    def _long_form(self, name: str) -> str | None:
        if not name.startswith("--"):
            return "--help" if name == "-h" else self._long_forms.get(name)
        name = name.replace("_", "-")
        if name in self._known:
            return name
        # As in vLLM, the start of a name will do.
        longer = _beginning_with(name, self._hinted) or _beginning_with(name, self._known)
        return longer[0] if len(longer) == 1 else None

    def _unknown(self, name: str, after: str) -> str:
        if after in self._secret_flags:
            return f"an unknown argument follows {after}: if that is its value, write {after}=VALUE"
        short = "-" + name.lstrip("-")
        if self._long_forms.get(short) in self._hinted:
            return f"unknown argument {name}; did you mean {short} ({self._long_forms[short]})?"
        dashed = "-" + short.replace("_", "-")
        if 1 < len(longer := _beginning_with(dashed, self._hinted)) <= 4:
            return f"unknown argument {name}; did you mean {' or '.join(longer)}?"
        ours = [*map(flag, self._fields), "--config"]
        return f"unknown argument {name}{suggestion(dashed, ours) or suggestion(dashed, self._hinted)}"


def _beginning_with(start: str, names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(start))


def amendment(long_form: str, keys: str, text: str, as_typed: bool) -> tuple[str, Any]:
    name = long_form.removeprefix("--").replace("-", "_") + keys
    if name.endswith("+"):  # vLLM's way to write a list
        return name.removesuffix("+"), text.split(",")
    return name, text if as_typed else dotted.json_or_text(text)


def spellings(name: str) -> list[str]:
    return [flag(name), _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [flag(name)]


def argparse_options(name: str, fields: Fields) -> dict[str, Any]:
    field = fields[name]
    default = shown_default(field)
    meaning = f"{field.description} Default: {default}." if default else str(field.description)
    options: dict[str, Any] = {"help": meaning.replace("%", "%%").replace("`", "")}
    if is_switch(field):
        return options | {"action": argparse.BooleanOptionalAction}
    options["metavar"] = placeholder(name, field)
    if is_list(field):
        return options | {"nargs": "+", "action": "extend"}
    if name == "hf_token":  # vLLM's may stand alone
        return options | {"nargs": "?", "const": True}
    return options
