"""model.safetensors: tensors, and under the metadata key `gpuyard` a JSON account of all else that `predict` needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json
from safetensors import SafetensorError, safe_open

from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError
from gpuyard_kinds.shared.models.base import FORMAT, Tensors
from gpuyard_kinds.shared.models.kmeans import KmeansModel
from gpuyard_kinds.shared.models.networks import CnnModel, LstmModel, MlpModel, RbmModel

AnyModel = KmeansModel | MlpModel | CnnModel | RbmModel | LstmModel
_ANY: TypeAdapter[AnyModel] = TypeAdapter(Annotated[AnyModel, Field(discriminator="kind")])


def read_model(source: Source) -> AnyModel:
    """Reads the header alone."""
    with _opened(source) as file:
        described = from_json((file.metadata() or {}).get("gpuyard", "null"))
        if isinstance(described, dict) and described.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise BadInputError(f"{source.name} was made by a newer gpuyard; upgrade this one")
        model = _ANY.validate_python(described)
        for name, shape in model.shapes().items():
            if (file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()) != (shape, "F64"):
                raise BadInputError(f"{source.name} is damaged: its {name} should be float64 of shape {shape}")
    return model


def read_tensors(source: Source) -> Tensors:
    with _opened(source) as file:
        return dict(file.get_tensors())


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    try:
        with source.on_disk() as path, safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, ValidationError, ValueError, TypeError):
        raise BadInputError(f"{source.name} is not a whole model.safetensors from a gpuyard job") from None
