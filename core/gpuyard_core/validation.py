"""Turns pydantic's findings into one reason for each field."""

from collections.abc import Sequence
from typing import TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from gpuyard_core.errors import MOST_FIELDS, InvalidError
from gpuyard_core.formatting import suggest
from gpuyard_core.units import NAME_PATTERN, TEXT_PATTERN

_PATTERNS = {
    NAME_PATTERN: "should start with a letter or digit, and hold only those and . _ @ -",
    TEXT_PATTERN: "should be one line, with no control characters",
}
M = TypeVar("M", bound=BaseModel)


class Request(BaseModel):
    """A model of what users send: no unknown fields. "10" and 10.0 are 10, "yes" is true, and null is the default."""

    # A traceback must not quote a job's `env`.
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: v for name, v in given.items() if v is not None} if isinstance(given, dict) else given

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (wanted, *get_args(wanted)):
            raise ValueError(f"cannot be {str(value).lower()}: it is not a switch")
        return value


class Query(BaseModel):
    """A model of a query string, in which every value is text."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


def validate(model: type[M], data: object, within: Sequence[str] = ()) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = {
            ".".join(map(str, [*within, *f["loc"]])).removesuffix(".[key]") or "body": _reason(model, f)
            for f in error.errors(include_url=False)[:MOST_FIELDS]
        }
        raise InvalidError(faults) from None


def _reason(model: type[BaseModel], found: ErrorDetails) -> str:
    match found["type"]:
        case "extra_forbidden":
            *path, name = found["loc"]
            for step in (step for step in path if isinstance(step, str)):
                nested = model.model_fields[step].annotation
                model = cast(type[BaseModel], next(iter(get_args(nested)), nested))
            return f"unknown field; {suggest(str(name), model.model_fields)}"
        case "missing":
            return "is required"
        case "string_type" if isinstance(found["input"], int | float):
            return "should be text; put it in quotes"
        case "model_type":
            return "should be an object"
        case "value_error":
            return str(found["ctx"]["error"])
        case "string_pattern_mismatch" if found["ctx"]["pattern"] in _PATTERNS:
            return _PATTERNS[found["ctx"]["pattern"]]
    return found["msg"].removeprefix("Input ").removeprefix("String ")
