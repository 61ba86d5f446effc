"""Errors whose message is meant for the user."""

from itertools import islice

MOST_FIELDS = 20


class GpuyardError(Exception):
    """The base of every error that gpuyard raises on purpose. `details` join the API's problem document."""

    # The status is that of the API's reply.
    code, status = "internal", 500

    def __init__(self, message: str, code: str | None = None, **details: object) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.details = details


class NotFoundError(GpuyardError):
    code, status = "not_found", 404


class ConflictError(GpuyardError):
    code, status = "conflict", 409


class InvalidError(GpuyardError):
    """A request that cannot be carried out as it stands, with the reason for each field at fault."""

    code, status = "invalid", 422

    def __init__(self, fields: dict[str, str], code: str | None = None, **details: object) -> None:
        fields = {name[:200]: reason for name, reason in islice(fields.items(), MOST_FIELDS)}
        message = "; ".join(f"{name}: {reason}" for name, reason in fields.items())
        super().__init__(message, code, fields=fields, **details)
        self.fields = fields


class StorageUnavailableError(GpuyardError):
    code, status = "storage_unavailable", 503


class QueueFullError(GpuyardError):
    code, status = "queue_full", 429


class NoWorkerError(GpuyardError):
    code, status = "no_worker_fits", 422


class BadInputError(GpuyardError):
    """Data that does not fit the job. `field` is the part of the spec to change, where that is not the input."""

    code = "bad_input"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NoRowsError(BadInputError):
    pass
