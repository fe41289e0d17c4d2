"""One line for each event, as text or JSON. Pass `extra={"request_id": ...}` for an event of one request."""

import logging

from pythonjsonlogger.json import JsonFormatter

_PACKAGES = ("octavo", "octavo_api", "octavo_engine", "octavo_runtime", "octavo_scaler", "octavo_worker")
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), 0x85, 0x2028, 0x2029)}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return (super().format(record) + (f" request_id={request_id}" if request_id else "")).translate(_ESCAPES)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, JsonFormatter) for handler in logging.getLogger().handlers)


def configure_logging(role: str, level: str, form: str) -> None:
    handler = logging.StreamHandler()
    if form == "json":
        names, fields = {"levelname": "level"}, {"service": role}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(message)s", rename_fields=names, static_fields=fields, timestamp=True)
        )
    else:
        handler.setFormatter(_TextFormatter(f"%(asctime)s %(levelname)s [{role}] %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
