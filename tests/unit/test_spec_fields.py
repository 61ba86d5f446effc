"""The client has no pydantic, so it lists the fields of two of its models. These tests hold the lists to the models."""

import pytest

from gpuyard.cli.commands.stack import WORKER_FIELDS
from gpuyard.sdk.spec_fields import SPEC_ARGUMENTS, SPEC_FIELDS, Grid
from gpuyard_core.spec import Resources
from gpuyard_core.sweeps import SweepSpec
from gpuyard_worker.options import WorkerOptions

# They say how to upload a folder, and never reach the server.
CLIENTS_OWN = {"follow_links", "include"}
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list[str]: "array",
    dict[str, str]: "object",
    Grid: "object",
}


def test_submit_takes_each_field_of_the_spec():
    assert set(SweepSpec.model_fields) - {"kind", "inputs", "params"} == SPEC_ARGUMENTS - CLIENTS_OWN


def test_each_resource_has_a_flag():
    listed = {field.place for field in SPEC_FIELDS if "." in field.place}
    assert listed == {f"resources.{name}" for name in Resources.model_fields}


@pytest.mark.parametrize("field", [f for f in SPEC_FIELDS if f.place not in CLIENTS_OWN], ids=lambda field: field.place)
def test_flag_gives_a_type_that_the_spec_takes(field):
    section, _, name = field.place.rpartition(".")
    schema = (Resources if section else SweepSpec).model_json_schema()["properties"][name]
    assert JSON_TYPES[field.type] in types_of(schema)


def test_each_option_of_a_worker_has_a_flag():
    assert {field.place for field in WORKER_FIELDS} == set(WorkerOptions.model_fields)


def types_of(schema):
    return {found for each in schema["anyOf"] for found in types_of(each)} if "anyOf" in schema else {schema["type"]}
