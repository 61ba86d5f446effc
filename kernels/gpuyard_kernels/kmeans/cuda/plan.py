"""What stays on a card, given its room. A pure function of sizes."""

from dataclasses import dataclass

from gpuyard_core import kernel_sizes
from gpuyard_core.kernel_sizes import STRIP
from gpuyard_kernels.arrays import round_up


@dataclass(frozen=True)
class Needs:
    """What one shard has to hold. `raw`, `state` and `packed` are bytes for each row."""

    rows: int
    raw: int  # the input, or 0 if it is on the card already
    state: int  # labels, distances, weights and the like
    packed: int
    groups: int  # how many have a bound, or 0 if bounds are not wanted
    compact: bool  # whether iterations read only the packed rows
    max_chunk: int  # what the host's buffers allow


@dataclass(frozen=True)
class Plan:
    kept: int  # the rows whose state stays; the others are streamed
    raw: bool  # whether their input stays too
    packed: bool  # whether their packed form does, or is made again for each batch
    groups: int
    batch: int  # the rows of one launch
    chunk: int  # the rows of one copy from the host
    size: int


def whole_strips(rows: int) -> int:
    return max(rows // STRIP, 1) * STRIP


def plan(needs: Needs, room: int) -> Plan:
    """The fastest that fits: first it gives up the bounds, then the packed rows, and only then streams.

    If nothing fits, it is the smallest.
    """
    rows, held = round_up(needs.rows, STRIP), 0 if needs.compact else needs.raw
    # Compact rows still need their input for the last labels.
    chunk = min(whole_strips(min(needs.max_chunk, room // (16 * max(needs.raw, 1)))), rows)
    buffers = 2 * chunk * (needs.raw - held)
    for packed, groups in ((True, needs.groups), (True, 0), (False, 0)):
        if not packed and held < needs.raw:
            break
        fixed = buffers + rows * kernel_sizes.resident_row_bytes(
            held, needs.state, needs.packed if packed else 0, groups
        )
        each = kernel_sizes.scratch_row_bytes(groups) + (0 if packed else needs.packed)
        wanted = kernel_sizes.batch_rows(needs.rows, groups)
        batch = whole_strips(min(wanted, (room - fixed) // each))
        if fixed + batch * each <= room and 16 * batch >= wanted:
            return Plan(needs.rows, not needs.compact, packed, groups, batch, chunk, fixed + batch * each)

    each = kernel_sizes.streamed_row_bytes(needs.raw, needs.state, needs.packed)
    chunk = min(whole_strips(min(needs.max_chunk, kernel_sizes.MAX_BATCH, room // (2 * each))), rows)
    packed = held < needs.raw
    row = kernel_sizes.resident_row_bytes(held, needs.state, needs.packed if packed else 0, 0)
    kept = min(max(room - chunk * each, 0) // row // STRIP * STRIP, needs.rows)
    return Plan(kept, not needs.compact, packed, 0, chunk, chunk, chunk * each + kept * row)
