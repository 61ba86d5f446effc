"""A worker whose calls a test makes itself. It runs nothing."""

import secrets
from functools import partial

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gpuyard_core.worker_protocol import KEY_HEADER, VERSION, VERSION_HEADER
from tests.support import eventually


class ManualWorker:
    def __init__(self, yard, token=None):
        self.headers = {VERSION_HEADER: str(VERSION), KEY_HEADER: secrets.token_hex()}
        self.http = yard.http_as(token or yard.new_token("worker"))
        self.http.headers.update(self.headers)
        welcome = self.http.post("/v1/workers/join").raise_for_status().json()
        self.instance_id, self.redis_url = welcome["instance_id"], welcome["redis_url"]
        # The only worker with this label, so that a job can be sent to it.
        self.resources = {"labels": {"instance": self.instance_id}}

    def redis(self):
        return redis.Redis.from_url(self.redis_url, protocol=2, socket_timeout=30, retry=Retry(NoBackoff(), 0))

    def call(self, call, **fields):
        reply = self.http.post("/v1/workers/calls", json={"calls": [{"call": call, **fields}]})
        return reply.raise_for_status().json()["replies"][0]

    def heartbeat(self, name=None, leases=(), **more):
        status = {"name": name or self.instance_id, "boot": "", "cpus": 4096, "memory": 2**44, "disk": 2**44}
        status |= {"kinds": ["script", "kmeans"], **self.resources, **more}
        self._heartbeat = partial(
            self.call, "heartbeat", status=status, folder_id=self.instance_id, leases=list(leases)
        )
        return self._heartbeat()["outcome"]

    def claim(self, job):
        """Waits for the job's first attempt, and returns the URL of its lease."""
        # It has fallen silent if its last heartbeat was some seconds ago.
        eventually(lambda: self._heartbeat() and self.call("claim", lease=[job.id, 1, 0], nonce="nonce"))
        return f"/v1/leases/{job.id}.1.0"
