"""One instance of a worker: it starts, joins, runs the attempts that it is sent, and leaves."""

import logging
import os
import threading
from functools import partial
from typing import NoReturn

import gpuyard
from gpuyard_core.failures import failure
from gpuyard_core.formatting import counted, suggest
from gpuyard_core.job import LeaseId
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.stop_request import StopRequest
from gpuyard_worker.attempt.run import Attempt
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.held_leases import HeldLeases
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.files.input_cache import InputCache
from gpuyard_worker.files.worker_folder import WorkerFolder
from gpuyard_worker.gang.network import Network, allow_locking
from gpuyard_worker.inventory.host import own_cgroup
from gpuyard_worker.inventory.monitor import GpuMonitor, choose_hardware
from gpuyard_worker.node.disk_space import keep_share_free, make_room
from gpuyard_worker.node.heartbeat import Heartbeat
from gpuyard_worker.options import WorkerOptions
from gpuyard_worker.processes.launcher import Launcher
from gpuyard_worker.runtimes.selection import Runtimes
from gpuyard_worker.supervision.memory_guard import MemoryGuard

log = logging.getLogger("gpuyard.worker")
_LAST_UPLOADS_SECONDS = 40
# How long to wait for the server at the start. A pool's workers start beside it, while its image may be on its way.
_PATIENCE, _POOL_PATIENCE = 20, 300
_HANDED_BACK = StopRequest(
    reason="shutdown", failure=failure("worker_lost", "Its worker was shut down, and handed the job back.")
)
_NO_ROOM = StopRequest(
    reason="worker_fault", failure=failure("worker_lost", "Its worker's disk was full, so it handed the job back.")
)


class Node:
    def __init__(self, options: WorkerOptions, settings: WorkerSettings) -> None:
        folder = WorkerFolder(settings.home, options.name)
        allow_locking()
        launcher = Launcher(folder.lock.fileno())
        runtimes = Runtimes(options, settings, folder, launcher)
        # Before this instance says that the last one's jobs are gone.
        runtimes.clean_up(list)
        client = gpuyard.Client()
        server = ServerConnection(client, settings, _POOL_PATIENCE if options.pool else _PATIENCE)
        server.check_redis()
        welcome = server.welcome
        self.instance_id, self.redis = welcome.instance_id, server.redis
        if options.pool and options.pool not in welcome.pools:
            log.warning("The server has not declared a pool %s; %s", options.pool, suggest(options.pool, welcome.pools))
        launcher.await_warm()
        monitor = GpuMonitor(choose_hardware(options, launcher), settings.quarantine_seconds)
        for card in monitor.cards:
            for problem in {card.problem, *card.cannot.values()} - {None}:
                log.warning("%s: %s", card.uuid, problem)
        self._services = WorkerServices(
            options=options,
            settings=settings,
            folder=folder,
            http=client.http,
            file_transfer=client.file_transfer,
            cache=InputCache(folder.cache, settings.cache_size),
            launcher=launcher,
            monitor=monitor,
            runtimes=runtimes,
            network=Network.find(options.address, self.redis.url, settings.sysfs),
            guard=MemoryGuard(own_cgroup()),
            send_heartbeat=lambda: self.heartbeat.send(),
        )
        self.leases, self.heartbeat = HeldLeases(server), Heartbeat(server, self._services, self.quit)
        seconds = self.heartbeat.seconds
        loops = [partial(monitor.watch, min(1, seconds), self.heartbeat.send)]
        loops.append(partial(runtimes.keep_cleaning_up, self.leases.ids))
        if settings.keep_free_percent:
            loops.append(partial(keep_share_free, self._services, settings.keep_free_percent, seconds))
        for loop in loops:
            threading.Thread(target=loop, daemon=True).start()

    def run(self, lease_id: LeaseId) -> None:
        with self.leases.holding(lease_id) as lease:
            if not lease:
                return
            if not make_room(self._services):
                # It goes offline first, so that the job is not sent here again.
                self.heartbeat.send()
                lease.request_stop(_NO_ROOM)
            Attempt(self._services, lease).run()

    def quit(self, status: int = 2) -> NoReturn:
        """Leaves first, so that the jobs it hands back are not sent here again. Then ends the process."""
        self.heartbeat.leave()
        log.info("Stopping, and handing back %s.", counted(len(self.leases.ids()), "job"))
        self.leases.stop_all(_HANDED_BACK, self._services.settings.grace_seconds + _LAST_UPLOADS_SECONDS)
        self._services.launcher.close()
        # Celery's own shutdown would wait for a broker that may be gone, and it holds nothing that matters.
        os._exit(status)
