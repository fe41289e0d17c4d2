"""Corrections to the `/openapi.json` that FastAPI generates."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI


def describe_truly(app: FastAPI, open_paths: Collection[str] | None) -> None:
    """Add what FastAPI cannot see: a null is an absent field and, given `open_paths`, the others need a key."""
    generate = app.openapi

    def amended() -> dict[str, Any]:
        if app.openapi_schema:
            return app.openapi_schema
        spec = generate()
        for name, schema in spec["components"]["schemas"].items():
            for field, kind in schema["properties"].items() if name.endswith("Body") else ():
                if field not in schema.get("required", ()) and {"type": "null"} not in kind.get("anyOf", ()):
                    notes = {key: kind.pop(key) for key in ("title", "default") if key in kind}
                    schema["properties"][field] = {"anyOf": [kind, {"type": "null"}], **notes}
        if open_paths is not None:
            spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            for path, operations in spec["paths"].items():
                for operation in operations.values() if path not in open_paths else ():
                    operation["security"] = [{"key": []}]
        return spec

    app.openapi = amended  # type: ignore[method-assign]
