"""The `lstm` kind's schema, and its checks at submit."""

from pydantic import Field

from gpuyard_core.data.datasets.corpus import preview_text
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, checking_input
from gpuyard_core.kinds.input_files import files_of
from gpuyard_core.validation import Request
from gpuyard_kinds.shared.networks import schema as networks
from gpuyard_kinds.shared.networks.schema import BatchSize, TrainingParams

MOST_CHARACTERS = 8000
# Of the sample that a model writes.
TEXT_LENGTH, TEMPERATURE = 1500, 0.8


class _Shape(Request):
    hidden: int = Field(200, ge=1, le=8192)
    """Cells in each layer."""
    layers: int = Field(2, ge=1, le=16)
    """How many layers."""
    peepholes: bool = False
    """Let the gates see the cell, as in Graves's LSTM. It is slower."""
    sequence_length: int = Field(64, ge=1, le=10_000)
    """Characters through which the gradient goes back. The state goes on from one run of them to the next."""
    steps: int | None = Field(None, ge=1, le=1_000_000_000)
    """Stop after this many batches. By default enough epochs for about 2,000, but no more than 40."""
    batch_size: BatchSize = 32
    """Runs of characters in a step."""


class LstmParams(TrainingParams, _Shape):
    """Parameters of the lstm kind."""


def check_text(file: str, length: int, different: int, params: LstmParams) -> None:
    if length <= (least := 2 * params.sequence_length):
        found = f"{file} has {counted(length, 'character')}"
        raise BadInputError(f"{found}, and a sequence_length of {params.sequence_length} takes more than {least:,}")
    if different < 2:
        raise BadInputError(f"{file} has only one character, over and over, so there is nothing to learn")


def _examine(params: LstmParams, sources: InputFiles) -> Estimate:
    with checking_input("data"):
        preview = sources.read_once(preview_text, sources["data"])
        if preview.whole:
            check_text(files_of(sources["data"]), preview.length, len(set(preview.start)), params)
    alphabet, hidden, length = min(MOST_CHARACTERS, 2 * len(set(preview.start))), params.hidden, params.sequence_length
    parameters = 8 * hidden * (hidden + 16) * params.layers + alphabet * (hidden + 32)
    activations = length * (alphabet + (5 if params.peepholes else 3) * hidden * params.layers)
    rows = preview.length // length
    return networks.of_network(parameters, activations, params.batch_size, rows, 2 * length, 4 * preview.length)


LSTM = Kind(
    name="lstm",
    description="Trains an LSTM to predict a text's next character, and writes a sample.",
    inputs={"data": Input(description="Plain text: a file, or a folder or glob of them.", required=True, shards=True)},
    params=LstmParams,
    outputs={**networks.NET_OUTPUTS, "sample.txt": "Text that the model has made up."},
    examine=_examine,
    run="gpuyard_kinds.lstm.run",
    gpu="torch",
    in_gangs=True,
)
