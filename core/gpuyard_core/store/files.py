"""The records of uploaded files. Their bytes are in the API's file storage."""

from pydantic import BaseModel

from gpuyard_core.errors import InvalidError, NotFoundError
from gpuyard_core.job import Stored
from gpuyard_core.store.connection import PREFIX, StorePart
from gpuyard_core.store.contents import MissingContentError
from gpuyard_core.store.trash import UNNAMED_SECONDS


class FileRecord(Stored):
    id: str
    owner: str


class Upload(BaseModel):
    """A file on its way straight to the bucket."""

    # Who may complete it.
    holder: str
    path: str
    size: int
    # The bucket's name for it.
    handle: str


class Files(StorePart):
    def add(self, file: FileRecord, attached: bool = False, key: str | None = None) -> FileRecord:
        """Returns this file, or the one that its owner has already uploaded under `key`.

        One that is `attached` is deleted with the last job that uses it.
        """
        given = {"file": file.id, "owner": file.owner, "record": file, "attached": attached, "key": key}
        found = self._connection.call("content/add_file", **given, content=file.content, seconds=UNNAMED_SECONDS)
        if not found:
            raise MissingContentError(file.sha256)
        stands = FileRecord.model_validate_json(found)
        if (stands.name, stands.sha256) != (file.name, file.sha256):
            reason = f"was used for file {stands.id}, with another name or body"
            raise InvalidError({"Idempotency-Key": reason}, "idempotency_key_reused")
        return stands

    def expect(self, upload_id: str, upload: Upload, seconds: int) -> None:
        self._redis.set(f"{PREFIX}upload:{upload_id}", upload.model_dump_json(), ex=seconds)

    def expected(self, upload_id: str, holder: str) -> Upload:
        found = self._redis.get(f"{PREFIX}upload:{upload_id}")
        upload = Upload.model_validate_json(found) if found else None
        if upload is None or upload.holder != holder:
            raise NotFoundError(f"There is no upload {upload_id}.")
        return upload

    def page(self, owner: str | None, cursor: int, least: int) -> tuple[list[FileRecord], int]:
        """In no order, and with the cursor of the next page, which is 0 after the last."""
        found: list[FileRecord] = []
        while True:
            cursor, keys = self._redis.scan(cursor, f"{PREFIX}file:*", 2000)
            files = map(FileRecord.model_validate_json, filter(None, self._read_each("HGET", keys, "record")))
            found += [file for file in files if owner in (None, file.owner)]
            if not cursor or len(found) >= least:
                return found, cursor

    def get(self, file_id: str, owner: str | None = None) -> FileRecord:
        """With `owner`, another's file does not exist."""
        found = self._redis.hget(f"{PREFIX}file:{file_id}", "record")
        file = FileRecord.model_validate_json(found) if found else None
        if file is None or owner not in (None, file.owner):
            raise NotFoundError(f"There is no file {file_id}.")
        return file
