"""The images that this worker has pulled, held to a size. It never removes one that was there before, or by force."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from docker.errors import APIError
from pydantic import BaseModel, TypeAdapter, ValidationError

from gpuyard.config import write_private
from gpuyard_worker.runtimes.docker.engine import ENGINE_ERRORS, connect, inspect_image

log = logging.getLogger("gpuyard.worker")


class _Image(BaseModel):
    reference: str
    id: str
    size: int


_IMAGES = TypeAdapter(list[_Image])


class ImageCache:
    def __init__(self, engine: Mapping[str, str], record: Path, limit: int) -> None:
        self._engine, self._record, self._limit = engine, record, limit
        self._in_use, self._lock = Counter[str](), threading.Lock()
        self._images: list[_Image] = []
        with suppress(FileNotFoundError, ValidationError):
            self._images = _IMAGES.validate_json(record.read_bytes())

    @contextmanager
    def using(self, reference: str) -> Iterator[Callable[[], None]]:
        """Keeps the image for a job. What it yields is to be called once the image has been pulled."""
        with self._lock:
            self._in_use[reference] += 1
            # Unless the engine says that it lacks the name, the name may be the operator's.
            is_ours = any(image.reference == reference for image in self._images)
        try:
            with suppress(*ENGINE_ERRORS), closing(connect(self._engine)) as api:
                is_ours = is_ours or not inspect_image(api, reference)
            yield lambda: self._note(reference) if is_ours else None
        finally:
            with self._lock:
                self._in_use -= Counter([reference])

    def _note(self, reference: str) -> None:
        with self._lock, suppress(*ENGINE_ERRORS), closing(connect(self._engine)) as api:
            if found := inspect_image(api, reference):
                fresh = _Image(reference=reference, id=found["Id"], size=found.get("Size", 0))
                others = [each for each in self._images if (each.reference, each.id) != (reference, fresh.id)]
                self._images = [*others, fresh]
            try:
                self._prune(api)
            finally:
                write_private(self._record, _IMAGES.dump_json(self._images).decode())

    def _prune(self, api: Any) -> None:
        """The least recently used first, which is their order."""
        newest = {image.reference: image for image in self._images}
        for image in self._images[:]:
            if sum({each.id: each.size for each in self._images}.values()) <= self._limit:
                return
            if image.reference not in self._in_use or image is not newest[image.reference]:
                # The engine refuses while a container has the image.
                with suppress(APIError):
                    _remove(api, image)
                    self._images.remove(image)


def _remove(api: Any, image: _Image) -> None:
    """By its name, so that it stays if it has another. By its id only if its name has moved on and left it none."""
    if (inspect_image(api, image.reference) or {}).get("Id") == image.id:
        api.remove_image(image.reference)
        log.info("Removed the image %s, to stay within GPUYARD_CACHE_SIZE.", image.reference)
    elif (found := inspect_image(api, image.id)) and not found.get("RepoTags"):
        api.remove_image(image.id)
