"""One boot of a worker: it joins, says what it has, runs the attempts that it is sent, and leaves."""

import logging
import os
import shutil
import threading
import time
from contextlib import suppress
from typing import NoReturn

from redis import RedisError

import gpuyard
from gpuyard.stack.health_checks import record_heartbeat
from gpuyard_core.formatting import counted, listed, suggest
from gpuyard_core.job import LeaseId, new_id
from gpuyard_core.kinds import KINDS
from gpuyard_core.placement.cuda import NO_TORCH
from gpuyard_core.placement.fleet import Worker
from gpuyard_core.placement.pools import no_card
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.units import GIB, MIB
from gpuyard_worker.attempt.run import Attempt
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.lease import HANDED_BACK, NO_ROOM, HeldLease
from gpuyard_worker.connection.membership import Membership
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
_NO_REDIS = "cannot reach Redis"
_LEAVES_HOST = "leaves its host's cores and memory to the worker with the cards"


class Node:
    def __init__(self, options: WorkerOptions, settings: WorkerSettings) -> None:
        self.boot, self._options = new_id(), options
        self._cpus, self._memory = host_cpus(), host_memory()
        self._folder = WorkerFolder(settings.home, options.name)
        self._shared_host = SharedHost(settings.shared_host, options.name) if settings.shared_host else None
        allow_locking()
        launcher = Launcher(self._folder.lock.fileno())
        runtimes = Runtimes(options, settings, self._folder, launcher)
        # Before this boot says that the last one's jobs are gone.
        runtimes.clean_up(list)
        client = gpuyard.Client()
        self._membership = Membership(client, settings, _POOL_PATIENCE if options.pool else _PATIENCE, boot=self.boot)
        self.redis, self._store = self._membership.redis, self._membership.open_store()
        self.beat_seconds = min(2.0, self._membership.lease_seconds / 5)
        if options.pool and options.pool not in (pools := [pool.name for pool in self._store.workers.pools()]):
            log.warning("The server has not declared a pool %s; %s", options.pool, suggest(options.pool, pools))
        launcher.await_warm()
        monitor = GpuMonitor(choose_hardware(options, launcher), settings.quarantine_seconds)
        for card in monitor.cards:
            for problem in {card.problem, *card.cannot.values()} - {None}:
                log.warning("%s: %s", card.uuid, problem)
        self._services = WorkerServices(
            options=options,
            settings=settings,
            folder=self._folder,
            store=self._store,
            http=client.http,
            file_transfer=client.file_transfer,
            cache=InputCache(self._folder.cache, settings.cache_size),
            launcher=launcher,
            monitor=monitor,
            runtimes=runtimes,
            fabric=Fabric.find(options.address, self.redis.url, settings.sysfs),
            guard=MemoryGuard(own_cgroup()),
            advert=self._advert,
            max_outputs=lambda: self._membership.max_outputs,
            beat=self.beat,
            withdraw=self._withdraw,
        )
        self._held: dict[LeaseId, HeldLease] = {}
        # Held while a beat is sent or the set of attempts changes, so that neither comes after `quit` has begun.
        self._changing = threading.Condition()
        self._stopping = self._is_full = False
        self._announced: str | None = None
        self._name_taken_since: float | None = None
        threading.Thread(target=self._membership.keep, args=[self.beat_seconds, self.quit], daemon=True).start()
        threading.Thread(target=self._hear_stops, daemon=True).start()
        threading.Thread(target=monitor.watch, args=[min(1, self.beat_seconds), self.beat], daemon=True).start()
        if settings.keep_free_percent:
            threading.Thread(target=self._spare_disk, args=[settings.keep_free_percent], daemon=True).start()
        threading.Thread(target=runtimes.keep_cleaning_up, args=[self._held.copy], daemon=True).start()

    def beat(self) -> None:
        self._services.launcher.dismiss_idle()
        with self._changing:
            try:
                problem = self._send_beat()
            except RedisError:
                problem = _NO_REDIS
            record_heartbeat(self._folder.root, problem and f"{self._options.name} {problem}.")

    def miss_beat(self) -> None:
        record_heartbeat(self._folder.root, f"{self._options.name} {_NO_REDIS}.")

    def run(self, lease_id: LeaseId) -> None:
        lease = HeldLease.claim(self._store.leases, lease_id, self.boot)
        if lease is None:
            return
        try:
            with self._changing:
                self._held[lease_id] = lease
                if self._stopping:
                    lease.end(HANDED_BACK)
                elif not self._has_room():
                    lease.end(NO_ROOM)
            Attempt(self._services, lease).run()
        finally:
            lease.close()
            with self._changing:
                del self._held[lease_id]
                self._changing.notify_all()

    def quit(self, status: int = 2) -> NoReturn:
        """Leaves first, so that the jobs it hands back are not sent here again. Then ends the process."""
        with self._changing:
            self._stopping = True
            with suppress(RedisError):
                self._store.workers.leave(self.boot)
            log.info("Stopping, and handing back %s.", counted(len(self._held), "job"))
            for lease in self._held.values():
                lease.end(HANDED_BACK)
            self._changing.wait_for(
                lambda: not self._held, timeout=self._services.settings.grace_seconds + _LAST_UPLOADS_SECONDS
            )
        self._services.launcher.close()
        # Celery's own shutdown would wait for a broker that may be gone, and it holds nothing that matters.
        os._exit(status)

    def _send_beat(self) -> str | None:
        """Returns why it is not ready, if it is not."""
        if self._stopping:
            return "is stopping"
        if not self._membership.in_touch:
            return "cannot reach the server"
        if not self._has_room():
            return "has a full disk"
        advert = self._advert()
        advert.unavailable = (lacks_cards := self._lacks_its_pools_cards(advert)) or advert.unavailable
        if not self._store.workers.beat(advert, self._folder.identity):
            self._wait_for_name()
            return "has the name of another worker that is online"
        self._name_taken_since = None
        cards = listed(card.name for card in advert.gpus) or "no GPU"
        state = advert.unavailable or f"is online with {counted(advert.cpus, 'core')} and {cards}"
        if state != self._announced:
            self._announced = state
            log.log(logging.ERROR if lacks_cards else logging.INFO, "%s %s.", advert.name, state)
        return lacks_cards

    def _lacks_its_pools_cards(self, advert: Worker) -> str | None:
        if not advert.pool or any(card.state == "ok" for card in advert.gpus):
            return None
        has_cards = any(pool.gpus for pool in self._store.workers.pools() if pool.name == advert.pool)
        return no_card(advert) if has_cards else None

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
            time.sleep(self.beat_seconds)

    def _withdraw(self) -> None:
        with self._changing, suppress(RedisError):
            self._membership.in_touch = False
            self._store.workers.leave(self.boot)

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
            with suppress(RedisError):
                self._store.workers.leave(self.boot)
        return not self._is_full

    def _advert(self) -> Worker:
        monitor, runtimes = self._services.monitor, self._services.runtimes
        lacks = runtimes.lacks() | {"torch": None if has_torch() else NO_TORCH}
        disk = shutil.disk_usage(self._folder.root).free + self._services.cache.size()
        step = GIB if disk > 8 * GIB else 16 * MIB
        share = self._shared_host.share(len(monitor.cards)) if self._shared_host else 1
        return Worker(
            name=self._options.name,
            boot=self.boot,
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
        elif time.monotonic() - self._name_taken_since > self._membership.lease_seconds + 2 * self.beat_seconds:
            log.error("Another live worker is named %s. Give this one another --name.", self._options.name)
            os._exit(2)

    def _hear_stops(self) -> None:
        """The message only hastens the renewal, which is what tells a lease that its attempt is over."""
        for message in self._store.connection.listen(f"stop:{self.boot}"):
            for lease_id, lease in list(self._held.items()):
                if message is None or message[1] == str(lease_id):
                    lease.renew_now()
