"""Settings, read from GPUYARD_* environment variables."""

import logging
import sys
from pathlib import Path
from typing import Self

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from gpuyard_core.units import GIB, MIB, Duration, Size


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GPUYARD_", env_ignore_empty=True)

    home: Path = user_data_path("gpuyard")
    worker_redis_url: SecretStr | None = None

    @classmethod
    def load(cls) -> Self:
        """The settings, or the end of the process with the variable at fault named."""
        try:
            return cls()
        except ValidationError as error:
            for found in error.errors():
                print(f"GPUYARD_{str(found['loc'][0]).upper()}: {found['msg']}", file=sys.stderr)
            raise SystemExit(2) from None


class ServerSettings(Settings):
    redis_url: SecretStr
    storage: Path | None = None
    admin_token: SecretStr | None = Field(None, min_length=24)
    lease_seconds: Duration = Field(30, ge=1)
    max_upload: Size = 1024 * GIB

    @property
    def storage_folder(self) -> Path:
        return self.storage or self.home / "storage"


class WorkerSettings(Settings):
    cache_size: Size = 50 * GIB
    grace_seconds: Duration = 10
    quarantine_seconds: Duration = 60
    max_log: Size = 64 * MIB


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("gpuyard").setLevel(logging.INFO)
