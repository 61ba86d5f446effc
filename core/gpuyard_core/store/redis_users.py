"""The instances of workers that have joined. Each has a Redis user that can read its Celery queue, and no more."""

import hashlib
import json

from redis import ResponseError

from gpuyard_core.celery_transport import QUEUE_PREFIX
from gpuyard_core.store.connection import PREFIX, Connection, StorePart
from gpuyard_core.store.tokens import TOKEN_KEYS


def rules_for(instance_id: str) -> list[str]:
    return [f"~{QUEUE_PREFIX}{instance_id}", "+ping", "+brpop"]


class RedisUsers(StorePart):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._database = int(self._redis.get_connection_kwargs().get("db") or 0)
        # Redis has one list of users for all its databases.
        self._stem = f"gpuyard-worker-{self._database}-"

    def join(self, instance_id: str, token_digest: str, password: str) -> str | None:
        """Returns the name of its user, or None if this Redis lets none be made."""
        hashed = hashlib.sha256(password.encode()).hexdigest()
        self._connection.call("workers/join", instance=instance_id, token=token_digest, password=hashed)
        try:
            self._make(instance_id, token_digest, hashed)
        except ResponseError:
            return None
        return self._stem + instance_id

    def has_joined(self, instance_id: str) -> bool:
        return bool(self._redis.hexists(f"{PREFIX}joined", instance_id))

    def reconcile(self) -> None:
        """Leaves a user for each instance that is still joined, and no other. Redis forgets them when it restarts."""
        try:
            # Read first, so that a user who is being made just now is not taken for a stray.
            present = {name.removeprefix(self._stem) for name in self._redis.acl_users() if name.startswith(self._stem)}
        except ResponseError:
            present = None
        joined = json.loads(self._connection.call("workers/prune_joined", tokens=TOKEN_KEYS["by_hash"]))
        if present is None:
            return
        for instance_id in present - joined.keys():
            self._redis.acl_deluser(self._stem + instance_id)
        for instance_id in joined.keys() - present:
            self._make(instance_id, joined[instance_id]["token"], joined[instance_id]["password"])

    def _make(self, instance_id: str, token_digest: str, hashed: str) -> None:
        rules = ["reset", "on", f"#{hashed}", *rules_for(instance_id)]
        if self._database:
            rules.append(f"+select|{self._database}")
        self._redis.execute_command("ACL SETUSER", self._stem + instance_id, *rules)
        # A revocation that came in between has found no user to remove.
        if not self._redis.hexists(TOKEN_KEYS["by_hash"], token_digest):
            self._redis.acl_deluser(self._stem + instance_id)
