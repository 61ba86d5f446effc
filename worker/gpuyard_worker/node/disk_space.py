"""Keeps room on a worker's disk, by evicting from its caches."""

import logging
import shutil
import time

from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.files.worker_folder import LEAST_DISK

log = logging.getLogger("gpuyard.worker")


def make_room(services: WorkerServices) -> bool:
    """Returns whether there is enough for a job to start."""
    if shutil.disk_usage(services.folder.root).free >= LEAST_DISK:
        return True
    evict(services, 2 * LEAST_DISK)
    return shutil.disk_usage(services.folder.root).free >= LEAST_DISK


def keep_share_free(services: WorkerServices, percent: int, seconds: float) -> None:
    """The caches give way before the disk is so full that Kubernetes would evict the pod."""
    was_short = False
    while True:
        disk = shutil.disk_usage(services.folder.root)
        if is_short := (wanted := disk.total * percent // 100) > disk.free:
            if not was_short:
                log.warning("Less than %d%% of the disk is free, so the caches give way.", percent)
            evict(services, wanted)
        was_short = is_short
        time.sleep(seconds)


def evict(services: WorkerServices, wanted: int) -> None:
    services.cache.free_disk(wanted)
    services.runtimes.free_disk(wanted)
