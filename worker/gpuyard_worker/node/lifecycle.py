"""One instance of a worker: it joins, reports its status, runs the attempts that it is sent, and leaves."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import gpuyard
from gpuyard import RefusedError
from gpuyard.stack.health_checks import record_heartbeat
from gpuyard_core.errors import GpuyardError
from gpuyard_core.failures import failure
from gpuyard_core.formatting import counted, listed, suggest
from gpuyard_core.job import LeaseId
from gpuyard_core.kinds import KINDS
from gpuyard_core.placement.cuda import NO_TORCH
from gpuyard_core.placement.fleet import Worker
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.stop_request import StopRequest
from gpuyard_core.units import GIB, MIB
from gpuyard_core.worker_protocol import HeartbeatCall
from gpuyard_worker.attempt.run import Attempt
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.held_leases import HeldLeases
from gpuyard_worker.connection.server import ServerConnection
from gpuyard_worker.files.input_cache import InputCache
from gpuyard_worker.files.worker_folder import LEAST_DISK, WorkerFolder
from gpuyard_worker.gang.fabric import Fabric, allow_locking
from gpuyard_worker.inventory.host import SharedHost, host_cpus, host_memory, own_cgroup
from gpuyard_worker.inventory.kinds import broken_kinds, working_kinds
from gpuyard_worker.inventory.monitor import GpuMonitor, choose_hardware
from gpuyard_worker.options import WorkerOptions, build, has_torch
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
_NO_SERVER = "cannot reach the server"
_LEAVES_HOST = "leaves its host's cores and memory to the worker with the cards"


class Node:
    def __init__(self, options: WorkerOptions, settings: WorkerSettings) -> None:
        self._options = options
        self._cpus, self._memory = host_cpus(), host_memory()
        self._folder = WorkerFolder(settings.home, options.name)
        self._shared_host = SharedHost(settings.shared_host, options.name) if settings.shared_host else None
        allow_locking()
        launcher = Launcher(self._folder.lock.fileno())
        runtimes = Runtimes(options, settings, self._folder, launcher)
        # Before this instance says that the last one's jobs are gone.
        runtimes.clean_up(list)
        client = gpuyard.Client()
        self._server = ServerConnection(client, settings, _POOL_PATIENCE if options.pool else _PATIENCE)
        self._server.check_redis()
        welcome = self._server.welcome
        self.instance_id, self.redis = welcome.instance_id, self._server.redis
        self.heartbeat_seconds = min(2.0, welcome.lease_seconds / 5)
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
            folder=self._folder,
            http=client.http,
            file_transfer=client.file_transfer,
            cache=InputCache(self._folder.cache, settings.cache_size),
            launcher=launcher,
            monitor=monitor,
            runtimes=runtimes,
            fabric=Fabric.find(options.address, self.redis.url, settings.sysfs),
            guard=MemoryGuard(own_cgroup()),
            send_heartbeat=self.send_heartbeat,
        )
        self.leases = HeldLeases(self._server)
        # Held while a heartbeat is sent, so that none comes after the worker has left.
        self._heartbeat_lock = threading.Lock()
        self._stopping = self._is_full = False
        self._announced: str | None = None
        self._name_taken_since: float | None = None
        threading.Thread(
            target=monitor.watch, args=[min(1, self.heartbeat_seconds), self.send_heartbeat], daemon=True
        ).start()
        if settings.keep_free_percent:
            threading.Thread(target=self._spare_disk, args=[settings.keep_free_percent], daemon=True).start()
        threading.Thread(target=runtimes.keep_cleaning_up, args=[self.leases.ids], daemon=True).start()

    def send_heartbeat(self) -> None:
        self._services.launcher.dismiss_idle()
        with self._heartbeat_lock:
            self._record_health(self._ask_server(self._send_heartbeat))

    def note_redis_is_away(self) -> None:
        """Its Redis user may be gone. Joining again brings that back, or shows that its token has been revoked."""
        self._record_health(self._ask_server(self._join_again) or "cannot reach Redis")

    def run(self, lease_id: LeaseId) -> None:
        with self.leases.holding(lease_id) as lease:
            if not lease:
                return
            if not self._has_room():
                lease.request_stop(_NO_ROOM)
            Attempt(self._services, lease).run()

    def quit(self, status: int = 2) -> NoReturn:
        """Leaves first, so that the jobs it hands back are not sent here again. Then ends the process."""
        with self._heartbeat_lock, suppress(gpuyard.GpuyardError):
            self._stopping = True
            self._server.leave()
        log.info("Stopping, and handing back %s.", counted(len(self.leases.ids()), "job"))
        self.leases.stop_all(_HANDED_BACK, self._services.settings.grace_seconds + _LAST_UPLOADS_SECONDS)
        self._services.launcher.close()
        # Celery's own shutdown would wait for a broker that may be gone, and it holds nothing that matters.
        os._exit(status)

    def _record_health(self, problem: str | None) -> None:
        record_heartbeat(self._folder.root, problem and f"{self._options.name} {problem}.")

    def _ask_server(self, call: Callable[[], str | None]) -> str | None:
        """Returns why the worker is not ready, if it is not."""
        if self._stopping:
            return "is stopping"
        try:
            return call()
        except (gpuyard.GpuyardError, GpuyardError) as error:
            if isinstance(error, GpuyardError) or (isinstance(error, RefusedError) and error.status in (401, 403)):
                log.error("The server no longer accepts this worker: %s", error)
                self._stopping = True
                threading.Thread(target=self.quit).start()
            elif self._announced != _NO_SERVER:
                self._announced = _NO_SERVER
                log.warning("%s Taking no jobs until it answers.", error)
            return _NO_SERVER

    def _join_again(self) -> None:
        if self._server.redis_in(self._server.join()).url != self.redis.url:
            raise GpuyardError("It now names another Redis. Start this worker again.")

    def _send_heartbeat(self) -> str | None:
        if not self._has_room():
            return "has a full disk"
        status = self._status()
        call = HeartbeatCall(status=status, folder_id=self._folder.identity)
        if (reply := self._server.heartbeat(call)).outcome == "not_joined":
            self._join_again()
            reply = self._server.heartbeat(call)
        if reply.outcome == "name_taken":
            self._wait_for_name()
            return "has the name of another worker that is online"
        self._name_taken_since = None
        cards = listed(card.name for card in status.gpus) or "no GPU"
        state = reply.problem or status.unavailable or f"is online with {counted(status.cpus, 'core')} and {cards}"
        if state != self._announced:
            self._announced = state
            log.log(logging.ERROR if reply.problem else logging.INFO, "%s %s.", status.name, state)
        return reply.problem

    def _spare_disk(self, percent: int) -> None:
        """The caches give way before the disk is so full that Kubernetes would evict the pod."""
        was_short = False
        while True:
            disk = shutil.disk_usage(self._folder.root)
            if is_short := (wanted := disk.total * percent // 100) > disk.free:
                if not was_short:
                    log.warning("Less than %d%% of the disk is free, so the caches give way.", percent)
                self._services.cache.free_disk(wanted)
                self._services.runtimes.free_disk(wanted)
            was_short = is_short
            time.sleep(self.heartbeat_seconds)

    def _has_room(self) -> bool:
        """With a full disk a worker goes offline. It would otherwise fail jobs faster than others run them."""
        if shutil.disk_usage(self._folder.root).free < LEAST_DISK:
            self._services.cache.free_disk(2 * LEAST_DISK)
            self._services.runtimes.free_disk(2 * LEAST_DISK)
        was_full, self._is_full = self._is_full, shutil.disk_usage(self._folder.root).free < LEAST_DISK
        if self._is_full and not was_full:
            log.warning("The disk of %s is full. Taking no jobs until it has room.", self._folder.root)
            self._announced = None
        if self._is_full:
            with suppress(gpuyard.GpuyardError):
                self._server.leave()
        return not self._is_full

    def _status(self) -> Worker:
        monitor, runtimes = self._services.monitor, self._services.runtimes
        lacks = runtimes.lacks() | {"torch": None if has_torch() else NO_TORCH}
        disk = shutil.disk_usage(self._folder.root).free + self._services.cache.size()
        step = GIB if disk > 8 * GIB else 16 * MIB
        share = self._shared_host.share(len(monitor.cards)) if self._shared_host else 1
        return Worker(
            name=self._options.name,
            instance_id=self.instance_id,
            pool=self._options.pool,
            image=self._options.image,
            address=self._services.fabric.address,
            network=self._services.fabric.network,
            build=build(),
            containers=runtimes.has_containers,
            unavailable=None if share else _LEAVES_HOST,
            cpus=self._options.cpus or max(1, int(self._cpus * share)),
            memory=int(self._memory * (share or 1)),
            disk=disk // step * step,
            labels=self._options.labels,
            kinds=[name for name in working_kinds() if has_torch() or not KINDS[name].needs_torch],
            cannot=broken_kinds(),
            mounts=sorted(self._options.mounts),
            lacks={feature: reason for feature, reason in lacks.items() if reason},
            driver=monitor.reading.driver,
            cuda=monitor.reading.cuda,
            driver_problem=monitor.reading.problem,
            simulated=monitor.hardware.simulated,
            gpus=monitor.cards,
        )

    def _wait_for_name(self) -> None:
        """A dead worker's name is free within one lease. A live one's never will be."""
        if self._name_taken_since is None:
            self._announced, self._name_taken_since = None, time.monotonic()
            log.warning("Another worker is online as %s. Waiting one lease, in case it has died.", self._options.name)
        elif (
            time.monotonic() - self._name_taken_since > self._server.welcome.lease_seconds + 2 * self.heartbeat_seconds
        ):
            log.error("Another live worker is named %s. Give this one another --name.", self._options.name)
            os._exit(2)
