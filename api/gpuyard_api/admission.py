"""From a request to a stored job: everything that can be checked before a worker reads the data."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from gpuyard_api.server import Server
from gpuyard_api.storage import Incoming, off_loop
from gpuyard_core.data.source import Source
from gpuyard_core.errors import GpuyardError, InvalidError, NotFoundError
from gpuyard_core.job import new_id
from gpuyard_core.kinds import find_kind
from gpuyard_core.placement.needs import Needs
from gpuyard_core.spec import Spec
from gpuyard_core.store.files import FileRecord
from gpuyard_core.store.jobs import Idempotency
from gpuyard_core.store.tokens import Token
from gpuyard_core.validation import validate

Parts = Mapping[str, Sequence[tuple[str, Incoming]]]


def new_file(name: str, owner: str, incoming: Incoming) -> FileRecord:
    file_id = f"file-{new_id()}"
    # Some browsers send a whole path, and the name will be shown in messages.
    shown = "".join(filter(str.isprintable, PureWindowsPath(name).name))[-255:] or "file"
    path = f"files/{file_id}"
    return FileRecord(id=file_id, owner=owner, name=shown, size=incoming.size, sha256=incoming.sha256, path=path)


class Submission:
    def __init__(self, server: Server, caller: Token, body: object, parts: Parts) -> None:
        self._server, self._caller, self._body, self._parts = server, caller, body, parts
        self._attached: dict[str, tuple[FileRecord, Incoming]] = {}

    def submit(self, key: str | None) -> str:
        """Returns the job's id once the job and its files are on disk."""
        jobs, storage, owner = self._server.store.jobs, self._server.storage, self._caller.owner
        idempotency = Idempotency(key, self._fingerprint()) if key else None
        if idempotency and (earlier := jobs.repeated(owner, idempotency)):
            return earlier
        spec, files, needs = self.check()
        for file, incoming in self._attached.values():
            storage.keep(incoming, file.path, file.name)
        job_id, attached = new_id(), [file for file, _ in self._attached.values()]
        try:
            stored = jobs.submit(job_id, owner, spec, needs, files, attached, idempotency)
        except GpuyardError:
            # After any other error Redis may hold the job all the same, and then its files must stay.
            self._discard()
            raise
        if stored != job_id:
            self._discard()
        return stored

    def check(self) -> tuple[Spec, dict[str, list[FileRecord]], Needs]:
        spec = validate(Spec, self._body)
        kind = find_kind(spec.kind)
        for name, uploads in self._parts.items():
            if name in spec.inputs:
                raise InvalidError({f"inputs.{name}": "is given both in the spec and as a file"})
            attached = [(new_file(filename, self._caller.owner, incoming), incoming) for filename, incoming in uploads]
            self._attached |= {file.id: (file, incoming) for file, incoming in attached}
            spec.inputs[name] = attached[0][0].id if len(attached) == 1 else [file.id for file, _ in attached]
        spec = kind.complete(spec)
        files = {name: [self._find(name, file_id) for file_id in ids] for name, ids in spec.references().items()}
        sources = {name: self._source(found[0]) for name, found in files.items()}
        return spec, files, off_loop(lambda: kind.needs(spec, sources))

    def _find(self, name: str, file_id: str) -> FileRecord:
        if file_id in self._attached:
            return self._attached[file_id][0]
        try:
            return self._server.store.files.get(file_id, self._caller.sees)
        except NotFoundError:
            reason = f"there is no file {file_id[:100]}; upload one to /v1/files, or send it as a part of the form"
            raise InvalidError({f"inputs.{name}": reason}) from None

    def _source(self, file: FileRecord) -> Source:
        attached = self._attached.get(file.id)
        return Source(file.name, attached[1].path if attached else self._server.storage.local(file.path))

    def _fingerprint(self) -> str:
        contents = {name: [incoming.sha256 for _, incoming in uploads] for name, uploads in self._parts.items()}
        return hashlib.sha256(json.dumps([self._body, contents], sort_keys=True).encode()).hexdigest()

    def _discard(self) -> None:
        for file, _ in self._attached.values():
            self._server.storage.remove(file.path)
