"""The OpenAPI document, made from the models that check requests and shape replies."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel

from gpuyard_api.http.problems import Problem
from gpuyard_api.http.routing import Bodies, Operation, Routes

_PATH_PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")


def document(groups: Iterable[Routes]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for group in groups:
        for operation in group.operations:
            described = {**_describe(operation), "tags": [group.blueprint.name]}
            if group.roles:
                described |= {"description": f"Roles: {', '.join(group.roles)}.", "security": [{"token": []}]}
            path = _PATH_PARAMETER.sub(r"{\1}", operation.rule)
            paths.setdefault(path, {})[operation.method.lower()] = _resolve(described, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpuyard", "version": version("gpuyard")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(operation: Operation) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PATH_PARAMETER.findall(operation.rule)
    ]
    for place, model in (("query", operation.query), ("header", operation.headers)):
        whole = model.model_json_schema() if model else {}
        required = whole.get("required", ())
        for name, schema in whole.get("properties", {}).items():
            parameters.append({"name": name, "in": place, "required": name in required, "schema": schema})
    contents: list[Bodies] = [{"application/json": model} for model in operation.replies] or [operation.gives]
    responses = {
        str(status): {"description": HTTPStatus(status).phrase, "content": _content(content)}
        for status, content in zip((operation.status, 200), contents, strict=False)
    }
    responses["default"] = {"description": "A refusal", "content": _content({"application/problem+json": Problem})}
    body = {"requestBody": {"required": True, "content": _content(operation.takes)}} if operation.takes else {}
    named = {"operationId": operation.view.__name__, "summary": operation.view.__doc__}
    return {**named, "parameters": parameters, **body, "responses": responses}


def _content(by_type: Bodies) -> dict[str, Any]:
    return {media_type: {"schema": schema} for media_type, schema in by_type.items()}


def _resolve(part: Any, schemas: dict[str, Any]) -> Any:
    """Replaces each model with a reference to its schema, which it adds to `schemas`."""
    if isinstance(part, dict):
        return {key: _resolve(value, schemas) for key, value in part.items()}
    if isinstance(part, list):
        return [_resolve(value, schemas) for value in part]
    if isinstance(part, type) and issubclass(part, BaseModel):
        schema = part.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}), **{part.__name__: schema})
        return {"$ref": f"#/components/schemas/{part.__name__}"}
    return part
