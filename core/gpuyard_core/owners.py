"""The user and group ids under which an owner's isolated scripts run."""

from pydantic import BaseModel

# Linux distributions give no account an id from these two ranges. An owner's default id comes from the first.
DEFAULT_IDS = range(0x7000_0000, 0x7800_0000)
# Workers take groups for their own use from this one, so no owner may have any.
WORKER_IDS = range(0x7800_0000, 0x7FFE_0000)


class UnixUser(BaseModel, frozen=True):
    uid: int
    gid: int
