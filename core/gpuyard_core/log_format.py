"""Servers' and workers' own logs, as text or as one JSON object a line."""

import json
import logging
import re
from collections.abc import MutableMapping
from datetime import UTC, datetime
from typing import Any

_FIELDS = ("job", "attempt")
# Libraries quote what they were given: gunicorn a malformed header, httpx and Celery a URL.
_SECRET = re.compile(
    r"\bgy_[\w-]{40,}|(?<=://)[^/\s]*(?=@)|(?i:(?<=bearer )|(?<=signature=)|(?<=token=))[^\s&'\"]{16,}"
)


class JobLog(logging.LoggerAdapter[logging.Logger]):
    """For lines about one job, which then carry its id."""

    def __init__(self, logger: logging.Logger, job: str, attempt: int | None = None) -> None:
        super().__init__(logger, {"job": job, "attempt": attempt})
        self._job = job

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return super().process(f"Job {self._job}: {msg}", kwargs)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _without_secrets(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _without_secrets(record.getMessage()),
            **{name: getattr(record, name, None) for name in _FIELDS},
            "traceback": _without_secrets(self.formatException(record.exc_info)) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def _without_secrets(text: str) -> str:
    return _SECRET.sub("(hidden)", text)


def log_to_stderr(as_json: bool) -> None:
    handler = logging.StreamHandler()
    as_text = _Text("%(asctime)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json() if as_json else as_text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("gpuyard").setLevel(logging.INFO)
