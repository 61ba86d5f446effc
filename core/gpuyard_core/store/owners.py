"""Each owner's user and group id. One hash has them all, so a backup and a restore treat them as a whole."""

import hashlib

from gpuyard_core.errors import ConflictError
from gpuyard_core.owners import DEFAULT_IDS, UnixUser
from gpuyard_core.store.connection import PREFIX, StorePart

OWNERS_KEY = f"{PREFIX}owners"


class Owners(StorePart):
    def user(self, owner: str) -> UnixUser:
        """An owner that has no id yet gets one that follows from its name, or the next that is free.

        So a server that has lost its store does not hand the files on a mount to whoever comes first.
        """
        if not (found := self._redis.hget(OWNERS_KEY, owner)):
            wanted = DEFAULT_IDS[int.from_bytes(hashlib.sha256(owner.encode()).digest()) % len(DEFAULT_IDS)]
            found = self._connection.call("owners/add", owner=owner, uid=wanted)
        uid, gid = map(int, found.split(b":"))
        return UnixUser(uid=uid, gid=gid)

    def set_user(self, owner: str, user: UnixUser) -> None:
        if other := self._connection.call("owners/set", owner=owner, uid=user.uid, gid=user.gid):
            raise ConflictError(
                f"The owner {other.decode()} has the user id {user.uid}, and two owners with one id could read each"
                " other's files. To let them share files, give them one group id."
            )

    def reset_user(self, owner: str) -> None:
        self._redis.hdel(OWNERS_KEY, owner)

    def names(self) -> set[str]:
        return {name.decode() for name in self._redis.hkeys(OWNERS_KEY)}
