"""Corrections to the `/openapi.json` that FastAPI generates."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI


def _allow_nulls(schema: dict[str, Any]) -> None:
    for name, field in schema["properties"].items():
        is_required = name in schema.get("required", ())
        is_nullable = {"type": "null"} in field.get("anyOf", ())
        if not is_required and not is_nullable:
            annotations = {key: field.pop(key) for key in ("title", "default") if key in field}
            schema["properties"][name] = {"anyOf": [field, {"type": "null"}], **annotations}


def _require_key(spec: dict[str, Any], open_paths: Collection[str]) -> None:
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        if path not in open_paths:
            for operation in operations.values():
                operation["security"] = [{"key": []}]


def amend_openapi(app: FastAPI, open_paths: Collection[str] | None) -> None:
    """Add what FastAPI cannot see: a null is an absent field and, given `open_paths`, the others need a key."""
    generate = app.openapi

    def amended() -> dict[str, Any]:
        if app.openapi_schema:  # FastAPI keeps what `generate` returned, which has been amended in place
            return app.openapi_schema
        spec = generate()
        for name, schema in spec["components"]["schemas"].items():
            if name.endswith("Body"):
                _allow_nulls(schema)
        if open_paths is not None:
            _require_key(spec, open_paths)
        return spec

    app.openapi = amended  # type: ignore[method-assign]
