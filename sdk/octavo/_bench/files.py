"""Files of results: ours, which holds a sweep, and vLLM's, which has a line for each load."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from octavo._bench.measure import Result
from octavo._flags.dotted import json_or_text
from octavo._settings import BenchSettings
from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import numbered_lines, read_utf8


class _Load(msgspec.Struct):
    """What a plot needs of a saved result, beside its figures."""

    model_id: str
    request_rate: float | Literal["inf"]
    max_concurrency: int | None
    total_token_throughput: float
    label: str | None = None


def _saves_as_vllm(settings: BenchSettings) -> bool:
    """Unless it is turned off, naming a place for the result asks for it."""
    if settings.save_result is None:
        return bool(settings.result_dir or settings.result_filename or settings.append_result)
    return settings.save_result or settings.append_result


def check_writable(settings: BenchSettings) -> None:
    """Before the measurement, which a late failure would lose."""
    paths = [settings.output_json, settings.plot]
    if _saves_as_vllm(settings):
        Path(settings.result_dir or ".").mkdir(parents=True, exist_ok=True)
        paths.append(os.path.join(settings.result_dir or "", settings.result_filename or "the results"))
    for path in map(Path, filter(None, paths)):
        place = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
            raise StartupError(f"cannot write {path}: it is a folder or read-only, or its folder is missing")


def _vllm_name(result: Result) -> str:
    concurrency = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    load = f"{result['label'] or result['backend']}-{result['request_rate']}qps{concurrency}"
    return f"{load}-{Path(result['model_id']).name}-{result['date']}.json".replace("/", "_")


def save(results: Sequence[Result], settings: BenchSettings) -> None:
    if settings.output_json:
        content = json.dumps({"url": settings.url, "results": results}, indent=2)
        Path(settings.output_json).write_text(content + "\n")
    lines: dict[Path, list[str]] = {}
    for result in results if _saves_as_vllm(settings) else ():
        path = Path(settings.result_dir or "", settings.result_filename or _vllm_name(result))
        lines.setdefault(path, []).append(json.dumps(result))
    for path, texts in lines.items():
        is_continued = settings.append_result and path.is_file() and path.stat().st_size > 0
        with path.open("a" if is_continued else "w") as file:
            file.write("\n" * is_continued + "\n".join(texts))  # vLLM's files too end with no newline


def read_all(paths: Sequence[str]) -> list[Result]:
    """A result with no label gets its file's name, or the path if another file has that name."""
    stems = [Path(path).stem for path in paths]
    names = [stem if stems.count(stem) == 1 else path for path, stem in zip(paths, stems, strict=True)]
    return [
        result | {"label": result.get("label") or name}
        for path, name in zip(paths, names, strict=True)
        for result in _read(path)
    ]


def _read(path: str) -> list[Result]:
    """From either kind of file."""
    data = read_utf8(path)
    try:
        match json_or_text(data.decode()):
            case {"results": list(results)}:
                pass
            case dict(result):
                results = [result]
            case _:
                results = [json.loads(line) for _, line in numbered_lines(data)]
        for result in msgspec.convert(results, list[Result]):
            msgspec.convert(result, _Load)
            for key in (key for key in result if key.endswith(("_ttft_ms", "_tpot_ms", "_itl_ms", "_e2el_ms"))):
                msgspec.convert(result[key], float)
            msgspec.convert([result.get("output_throughput", 0), result.get("failed", 0)], list[float])
    except (RecursionError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a file of a benchmark's results: {error}") from None
    if not results:
        raise StartupError(f"{path} has no results")
    return results
