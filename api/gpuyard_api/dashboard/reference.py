"""/docs: the OpenAPI document, as a page."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from flask import Blueprint, Response
from markupsafe import Markup

from gpuyard_api.dashboard.rendering import page
from gpuyard_core.formatting import format_value


def pages(document: Mapping[str, Any]) -> Blueprint:
    blueprint, groups = Blueprint("reference", __name__), defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation["tags"][0]].append({**operation, "method": method.upper(), "path": path})
    schemas = dict(sorted(document["components"]["schemas"].items()))

    @blueprint.get("/docs")
    def reference() -> Response:
        return page("reference", groups=groups, schemas=schemas, type_of=type_of)

    return blueprint


def type_of(schema: Mapping[str, Any]) -> Markup:
    """A JSON Schema in a few words, with links to those that it names."""
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "allOf" in schema:
        params = [each["properties"]["params"] for each in schema.get("oneOf", ())]
        return type_of(schema["allOf"][0]) + Markup(", whose params are ") + type_of({"anyOf": params})
    if "anyOf" in schema:
        return Markup(" or ").join(dict.fromkeys(map(type_of, schema["anyOf"])))
    if "enum" in schema:
        return Markup(" | ").join(map(format_value, schema["enum"]))
    if "properties" in schema:
        return Markup("the field ") + Markup(", ").join(schema["properties"]) + ", and a file for each input"
    values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    if inner := schema.get("items") or (isinstance(values, dict) and values):
        return Markup("list of " if "items" in schema else "map to ") + type_of(inner)
    return Markup("{}").format(schema.get("format") or schema.get("type", "anything"))
