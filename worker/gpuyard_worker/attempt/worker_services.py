"""What a worker's attempts share."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuyard.transport.file_transfer import FileTransfer
from gpuyard.transport.http import Http
from gpuyard_core.placement.fleet import Worker
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.store import Store
from gpuyard_worker.files.input_cache import InputCache
from gpuyard_worker.files.worker_folder import WorkerFolder
from gpuyard_worker.gang.fabric import Fabric
from gpuyard_worker.inventory.monitor import GpuMonitor
from gpuyard_worker.options import WorkerOptions
from gpuyard_worker.processes.launcher import Launcher
from gpuyard_worker.runtimes.selection import Runtimes
from gpuyard_worker.supervision.memory_guard import MemoryGuard


@dataclass(frozen=True)
class WorkerServices:
    options: WorkerOptions
    settings: WorkerSettings
    folder: WorkerFolder
    store: Store
    http: Http
    file_transfer: FileTransfer
    cache: InputCache
    launcher: Launcher
    monitor: GpuMonitor
    runtimes: Runtimes
    guard: MemoryGuard
    fabric: Fabric
    advert: Callable[[], Worker]
    # The server's limit on an attempt's outputs, in bytes.
    max_outputs: Callable[[], int]
    # Tells the store at once how the cards stand.
    beat: Callable[[], None]
    # Takes the worker offline until the server answers it again.
    withdraw: Callable[[], None]
