"""What one server process holds."""

from flask import current_app

from gpuyard_api.changes import Changes
from gpuyard_api.storage import Storage
from gpuyard_core.settings import ServerSettings
from gpuyard_core.store import Store


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.store = Store(settings.redis_url.get_secret_value())
        self.storage = Storage(settings.storage_folder)
        self.changes = Changes(self.store.connection)


def current() -> Server:
    server: Server = current_app.extensions["gpuyard"]
    return server
