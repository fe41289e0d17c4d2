"""One line for each event, as text or JSON. Pass `extra={"request_id": ...}` for an event of one request."""

import logging
import os

from pythonjsonlogger.json import JsonFormatter

MODEL_VARIABLE = "_OCTAVO_LOGGED_MODEL"  # set for a model's processes where several models write to one log
_PACKAGES = ("octavo", "octavo_api", "octavo_engine", "octavo_runtime", "octavo_scaler", "octavo_worker")
_REQUESTS_LOGGER = "octavo_api.requests"


def printable(text: str) -> str:
    """Control and format characters are escaped, since they can forge a line, reorder it or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        if request_id := getattr(record, "request_id", None):
            line += f" request_id={request_id}"
        return printable(line)


def log_requests(enabled: bool) -> None:
    """Warnings about a request are logged either way."""
    parent_level = logging.getLogger("octavo_api").getEffectiveLevel()
    logging.getLogger(_REQUESTS_LOGGER).setLevel(logging.NOTSET if enabled else max(logging.WARNING, parent_level))


def logs_json() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.getLogger().handlers)


def configure_logging(role: str, level: str, form: str) -> None:
    handler = logging.StreamHandler()
    model = os.environ.get(MODEL_VARIABLE)
    if form == "json":
        formatter = JsonFormatter(
            "%(levelname)s %(message)s",
            rename_fields={"levelname": "level"},
            static_fields={"service": role} | ({"model": model} if model else {}),
            timestamp=True,
        )
        handler.setFormatter(formatter)
    else:
        origin = {"origin": f"{role} {model}" if model else role}
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s [%(origin)s] %(message)s", defaults=origin))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
