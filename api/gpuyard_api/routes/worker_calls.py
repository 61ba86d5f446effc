"""How a worker joins, and sends its calls. gpuyard_core.worker_protocol defines them."""

from dataclasses import replace

from pydantic import ValidationError

from gpuyard_api.auth.caller import open_request
from gpuyard_api.auth.workers import instance_id, redis_password
from gpuyard_api.http.request_bodies import read_body
from gpuyard_api.http.routing import Routes
from gpuyard_api.server import current
from gpuyard_api.services.worker_calls import answer
from gpuyard_core.errors import ConflictError, InvalidError
from gpuyard_core.worker_protocol import MOST_BATCH_BYTES, CallBatch, CardNotes, ReplyBatch, Welcome

# A whole fleet may share a token, and a refusal could cost a job its attempt.
routes = Routes("workers", ("worker", "admin"), metered=False)


@routes.add("POST /v1/workers/join")
def join() -> Welcome:
    """A worker's instance id, and where it finds its queue"""
    settings, store, password = current().settings, current().store, redis_password()
    own, given = settings.redis, settings.worker_redis_url
    redis = replace(own, url=given.get_secret_value()) if given else own
    user = store.redis_users.join(instance_id(), open_request().digest, password)
    # The server's own credentials are never handed out: they reach every job and token.
    if not (given and redis.parts.password):
        if user:
            redis = redis.as_user(user, password)
        elif not given:
            raise ConflictError("The server cannot make a Redis user for workers. Set its GPUYARD_WORKER_REDIS_URL.")
    return Welcome(
        instance_id=instance_id(),
        redis_url=redis.url,
        redis_certificate=redis.certificate,
        lease_seconds=settings.lease_seconds,
        pools=[pool.name for pool in store.workers.pools()],
    )


@routes.add("POST /v1/workers/calls", takes={"application/json": CallBatch})
def answer_calls() -> ReplyBatch:
    """A worker's heartbeat, and its claims, renewals, reports, meetings and finishes"""
    server, caller = current(), instance_id()
    try:
        batch = CallBatch.model_validate_json(read_body(MOST_BATCH_BYTES))
    except ValidationError as error:
        raise InvalidError({".".join(map(str, e["loc"])) or "body": e["msg"] for e in error.errors()}) from None
    return ReplyBatch(replies=[answer(server, caller, call) for call in batch.calls])


@routes.add("GET /v1/workers/cards/<uuid>/notes")
def get_card_notes(uuid: str) -> CardNotes:
    """The kernels that a running worker has turned off on one of its cards"""
    running = (worker for worker in current().store.workers.known() if worker.state != "offline")
    return CardNotes(notes=[n for worker in running for card in worker.gpus if card.uuid == uuid for n in card.notes])
