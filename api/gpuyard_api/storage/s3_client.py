"""S3 through fsspec, for a server that runs on gevent.

s3fs runs on asyncio, whose loop cannot share a thread with greenlets. It gets a real thread of its own.
"""

import asyncio
import errno
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
import botocore.exceptions
import gevent
from gevent.hub import Waiter
from gevent.monkey import get_original
from s3fs import S3FileSystem

from gpuyard_core.errors import StorageUnavailableError
from gpuyard_core.spec import S3

T = TypeVar("T")
_CONFIG = {
    "signature_version": "s3v4",
    # Many stores that speak S3 know nothing of its newer checksums.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "retries": {"max_attempts": 1},
    "max_pool_connections": 64,
}
# As Ceph, MinIO and others say that a bucket is full.
_FULL_CODES = ("QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull", "InsufficientStorage")
_FAULTS = (
    OSError,
    asyncio.TimeoutError,
    aiohttp.ClientError,
    botocore.exceptions.BotoCoreError,
    botocore.exceptions.ClientError,
)


class RefusedByS3Error(StorageUnavailableError):
    """The object is not there, is not the version that was asked for, or may not be read."""

    def __init__(self, message: str, denied: bool) -> None:
        super().__init__(message)
        self.denied = denied


def locate(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix(S3).partition("/")
    return {"Bucket": bucket, "Key": key}


class Client:
    """Credentials, region and endpoint come from the AWS_* variables, or wherever else botocore finds them."""

    def __init__(self, public_endpoint: str | None) -> None:
        self.files = _file_system(os.environ.get("AWS_REGION"))
        # s3fs's own five would keep a request waiting for long. Its caller tries again.
        self.files.retries = 2
        self._public_endpoint, self._signers = public_endpoint, dict[str, Any]()
        started = get_original("_thread", "allocate_lock")()
        started.acquire()

        def serve() -> None:
            self._loop = asyncio.new_event_loop()
            started.release()
            self._loop.run_forever()

        get_original("_thread", "start_new_thread")(serve, ())
        started.acquire()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Holds up only the caller's own greenlet."""
        outcome: list[T | Exception] = []
        waiter, done = Waiter(), gevent.get_hub().loop.async_()

        async def attempt() -> None:
            try:
                outcome.append(await work())
            except Exception as error:
                outcome.append(error)
            done.send()

        with done:
            done.start(waiter.switch, None)
            # The loop holds its tasks only weakly.
            tasks: list[object] = []
            self._loop.call_soon_threadsafe(lambda: tasks.append(self._loop.create_task(attempt())))
            waiter.get()
        if isinstance(found := outcome[0], Exception):
            raise translated(found) if isinstance(found, _FAULTS) else found
        return found

    def call(self, operation: str, **arguments: object) -> Any:
        """One of the calls of S3's own API, for which fsspec has no word."""
        return self.run(lambda: self.files._call_s3(operation, **arguments))

    def signed(self, operation: str, each: list[dict[str, Any]], seconds: int) -> list[str]:
        async def sign() -> list[str]:
            if (bucket := each[0]["Bucket"]) not in self._signers:
                self._signers[bucket] = _file_system(await self._region_of(bucket), self._public_endpoint)
            client = await self._signers[bucket].set_session()
            return [await client.generate_presigned_url(operation, arguments, seconds) for arguments in each]

        return self.run(sign)

    async def _region_of(self, bucket: str) -> str:
        """A call to the wrong region is sent on, and a presigned URL is not. S3 tells it also when it refuses."""
        client = await self.files.set_session()
        try:
            reply = await client.head_bucket(Bucket=bucket)
        except botocore.exceptions.ClientError as error:
            reply = error.response
        return str(reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or client.meta.region_name)


def _file_system(region: str | None, endpoint: str | None = None) -> Any:
    is_amazons = not (endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3"))
    # Left to itself, botocore signs for Amazon's global host, which the newer regions do not serve.
    config = _CONFIG | ({"s3": {"addressing_style": "virtual"}} if is_amazons else {})
    options = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
    return S3FileSystem(config_kwargs=config, client_kwargs={"region_name": region}, endpoint_url=endpoint, **options)


def translated(error: BaseException) -> StorageUnavailableError | OSError:
    reply = getattr(error.__cause__ or error, "response", None) or {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    unsaid = "it does not answer" if isinstance(error, TimeoutError) else type(error).__name__
    message = f"The server cannot use S3: {str(error).rstrip('.') or unsaid}."
    if status == 507 or reply.get("Error", {}).get("Code") in _FULL_CODES:
        return OSError(errno.ENOSPC, message)
    if isinstance(error, FileNotFoundError | PermissionError) or status in (404, 412, 416):
        return RefusedByS3Error(message, denied=isinstance(error, PermissionError))
    return StorageUnavailableError(message)
