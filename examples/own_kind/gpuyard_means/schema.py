"""What a `means` job takes and needs. The server imports this module, and no other of the package."""

from gpuyard_core.data.datasets.description import describe
from gpuyard_core.data.options import TableOptions
from gpuyard_core.kinds import PROCESS, Estimate, Input, InputFiles, Kind


class MeansParams(TableOptions):
    """Parameters of the means kind."""

    absolute: bool = False
    """Drop the signs first."""


def examine(params: MeansParams, files: InputFiles) -> Estimate:
    data = describe(files.preview_table("data", params))
    # The numbers, and two copies of them, each of 8 bytes.
    return Estimate(memory=PROCESS + 24 * data.rows * data.width, inputs={"data": data})


MEANS = Kind(
    name="means",
    description="Gives each column's mean.",
    inputs={"data": Input(description="A table or an array.", required=True, shards=True)},
    params=MeansParams,
    outputs={"means.npy": "One number for each column.", "report.html": "A self-contained summary."},
    examine=examine,
    run="gpuyard_means.run",
)
