"""Tells Kubernetes which of a pool's pods are busy, so that scaling down takes the idle ones.

The server does this because a worker's pod runs users' code, and so must hold no token for the cluster.
"""

import logging
import os
import ssl
import time
from pathlib import Path

import httpx
from redis import RedisError

from gpuyard_core.store import Store

log = logging.getLogger("gpuyard.server")
_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_SECONDS, _SECONDS_AFTER_FAILURE = 1, 15


class DeletionCosts:
    def __init__(self, store: Store, account: Path) -> None:
        self._store, self._account = store, account
        self._set: dict[str, int] = {}

    def run(self) -> None:
        while True:
            try:
                with self._connect() as cluster:
                    while True:
                        self._update(cluster)
                        time.sleep(_SECONDS)
            except RedisError:
                time.sleep(_SECONDS)
            except (httpx.HTTPError, OSError, KeyError) as error:
                log.warning("Busy pods could not be marked, so scaling down may interrupt jobs: %r", error)
                time.sleep(_SECONDS_AFTER_FAILURE)

    def _connect(self) -> httpx.Client:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        path = f"/api/v1/namespaces/{(self._account / 'namespace').read_text().strip()}/pods"
        return httpx.Client(
            base_url=httpx.URL(scheme="https", host=host, port=port, path=path),
            verify=ssl.create_default_context(cafile=self._account / "ca.crt"),
            trust_env=False,
        )

    def _update(self, cluster: httpx.Client) -> None:
        fleet = self._store.dispatch.snapshot().fleet
        costs = {worker.name: 0 for worker in fleet.workers if worker.pool and worker.state != "declared"}
        for booking in (booking for booking in fleet.bookings if booking.worker in costs):
            # It grows with the work at stake, in doublings, so that a long job causes few writes.
            costs[booking.worker] += 1 + int((fleet.now - booking.since) / 60).bit_length()
        self._set = {pod: cost for pod, cost in self._set.items() if pod in costs}
        for pod, cost in costs.items() - self._set.items():
            # The kubelet replaces the token from time to time.
            token = (self._account / "token").read_text().strip()
            response = cluster.patch(
                pod,
                json={"metadata": {"annotations": {_ANNOTATION: str(cost)}}},
                headers={"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
            )
            # A pool may have workers outside the cluster.
            if response.status_code != 404:
                response.raise_for_status()
            self._set[pod] = cost
