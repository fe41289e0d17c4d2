"""A list of models, in `octavo serve` or in a gateway's file. Each entry's flags go on top of the command's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from octavo._flags import config_file, dotted, foreign
from octavo._flags.fields import Fields, flag
from octavo._flags.reading import mistakes_in
from octavo._flags.report import Report
from octavo._flags.vllm_serve import SERVE
from octavo._settings import PROCESS_FIELDS, ModelsFileContent
from octavo_runtime.errors import StartupError
from octavo_runtime.settings import ModelSource

M = TypeVar("M", bound=ModelSource)


def read_models_file(content: Callable[[], bytes], path: str, fields: Fields) -> ModelsFileContent:
    """`fields` are the command's."""
    report = Report()
    source = f"--models-file {path}"
    top_fields = {name: field for name, field in ModelsFileContent.model_fields.items() if name not in PROCESS_FIELDS}
    fields = {**fields, **top_fields}
    entries = config_file.read(content, source, fields, foreign.beside(SERVE, fields), report)
    given = dotted.joined(entries, fields, report)
    if not report.mistakes and (given.keys() - top_fields.keys() or not given.get("models")):
        report.mistakes.append(f"{source} must have `models`, a list of one or more, and may have only `aliases` too")
    report.raise_problems()
    try:
        return ModelsFileContent(**given)
    except ValidationError as error:
        sources = {name: f"{source}: {name}" for name in given}
        raise StartupError(mistakes_in(error, given, sources, fields, is_first=True)[0]) from None


def each_model(
    kind: type[M],
    command: ModelSource,
    entries: Sequence[Mapping[str, Any]],
    stand_in: Callable[[Mapping[str, Any], str], M | None] = lambda values, mistake: None,
) -> list[M]:
    """With no entries, the command's own model. A wrong entry fails them all, unless it gets a `stand_in`."""
    report = Report()
    fields = type(command).model_fields
    defaults = {name: getattr(command, name) for name in command.model_fields_set & kind.model_fields.keys()}
    if not command.model:
        del defaults["model"]
    models = []
    for place, entry in enumerate(entries or [{}], start=1):
        own = Report(ignored=report.ignored)
        given = foreign.translated(entry, foreign.beside(SERVE, fields), fields, own)
        for name in [name for name in given if name in PROCESS_FIELDS or name not in kind.model_fields]:
            own.mistakes.append(f"{flag(name)} is for the whole server, and not for one model")
            del given[name]
        values = defaults | given
        try:
            model: M | None = kind(**values)
        except ValidationError as error:
            model = None
            own.mistakes += mistakes_in(error, values, {name: flag(name) for name in values}, fields, is_first=False)
        if "model" not in values:
            own.mistakes.append("`model` is required")
        if own.problems:
            model = stand_in(values, "; ".join(own.problems))
        if model:
            models.append(model)
        else:
            report.mistakes += [f"model {place} of the list: {each}" if entries else each for each in own.problems]
    if not report.mistakes and command.model and command.model not in (each.model for each in models):
        report.mistakes.append(f"the model {command.model} was given beside a list of models: add it to that list")
    report.raise_problems()
    report.log()
    return models
