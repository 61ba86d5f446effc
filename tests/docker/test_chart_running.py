"""The chart's pods as containers, with jobs through them."""

import base64
import copy
import json
import os

import httpx
import pytest
from docker.types import Mount

from gpuyard import Client
from tests.deploy.chart import container, render
from tests.deploy.cluster import record
from tests.docker.pods import Node
from tests.support import await_line, eventually, story
from tests.support.samples import A100

DATA = {"name": "data", "source": {"persistentVolumeClaim": {"claimName": "data"}}}
PROXY = [{"name": "HTTP_PROXY", "value": "http://127.0.0.1:9"}]
UNTIL_THE_SECOND_ATTEMPT = ["sh", "-c", "echo started; [ $GPUYARD_ATTEMPT = 2 ] || sleep 300"]


def release_of(images):
    worker = images.name("worker-cpu")
    values = {
        "image": {"registry": "localhost", "tag": images.tag},
        "redis": {"image": images.name("redis")},
        "server": {"podDeletionCost": False},
        "pools": [
            {"name": "cpu", "memory": "2Gi", "labels": {"rack": "7"}, "env": PROXY},
            {
                "name": "gpu",
                "gpus": 1,
                "image": worker,
                "autoscaling": {"maxReplicas": 2},
            },
            {"name": "team", "image": worker, "isolate": True, "secrets": ["hub"], "volumes": [DATA]},
        ],
        "serviceMonitor": {"enabled": True},
    }
    release = render(values)
    release.objects.append(record("Secret", "hub", data={"key": base64.b64encode(b"hub key").decode()}))
    return release


@pytest.fixture(scope="module")
def node(images):
    """With Redis and the server running, and no worker."""
    with Node(release_of(images), images) as node:
        # Kubernetes starts them in any order.
        node.server = node.start("gpuyard-server")
        node.redis = node.start("gpuyard-redis").await_ready()
        node.server.await_ready()
        yield node


def url_of(node):
    return f"http://127.0.0.1:{node.server.port('http')}"


def admin_of(node):
    return Client(url_of(node), node.release.secret("gpuyard", "admin-token"))


@pytest.fixture
def admin(node):
    yield admin_of(node)
    for job in admin_of(node).jobs(state="queued"):
        job.cancel()


@pytest.fixture
def start_worker(node):
    started = []

    def start(pool, *more, mounts=()):
        compiled = Mount("/var/lib/gpuyard/numba", str(node.images.kernels), "bind")
        name = f"{pool}-{os.urandom(3).hex()}"
        started.append(node.start(f"gpuyard-pool-{pool}", *more, name=name, mounts=[compiled, *mounts]))
        return started[-1]

    yield start
    for pod in started:
        pod.terminate()
        pod.remove()


def helm_test(node, seconds=None):
    pod = copy.deepcopy(node.release.pods["gpuyard-test"])
    pod["metadata"]["name"] = f"test-{os.urandom(3).hex()}"
    container(pod)["command"][-1] = seconds or container(pod)["command"][-1]
    node.release.objects.append(pod)
    return node.start(pod["metadata"]["name"]).finish()


def ask(node, path, secret):
    headers = {"Authorization": f"Bearer {node.release.secret(secret['name'], secret['key'])}"}
    return httpx.get(url_of(node) + path, headers=headers, trust_env=False).raise_for_status()


def test_helm_test_runs_a_job_and_every_probe_passes(node, admin, start_worker):
    worker = start_worker("cpu").await_ready()
    status, said = helm_test(node)
    assert (status, said.split()[-3:]) == (0, ["succeeded", "on", f"{worker.name}."]), said
    for pod in (node.redis, node.server, worker):
        assert all(pod.passes(probe) for probe in pod.main if probe.endswith("Probe")), pod.name
        _, (said, errors) = pod.container.exec_run(
            ["sh", "-c", "id -u; grep CapBnd /proc/self/status; touch /usr/x"], demux=True
        )
        assert (said.split(), b"Read-only file system" in errors) == ([b"10001", b"CapBnd:", b"0" * 16], True)
    assert [each["memory"] for each in admin.workers() if each["name"] == worker.name] == [2 * 2**30]


def test_helm_test_says_where_to_look_when_no_worker_comes(node, admin):
    status, said = helm_test(node, seconds="1")
    assert status == 1
    assert "is empty" in said
    assert "No worker is online. `kubectl describe pods" in said
    assert not list(admin.jobs(state="queued"))


def test_gpu_pools_pod_that_sees_no_card_is_not_ready_and_gets_no_job(node, admin, start_worker):
    cause = "sees no NVIDIA driver, though its pool has cards: set the pool's runtimeClassName"
    start_worker("cpu").await_ready()
    blind = start_worker("gpu")
    eventually(lambda: cause in blind.probe("readinessProbe")[1], 120, longest_pause=1)
    assert (blind.passes("readinessProbe"), blind.passes("livenessProbe")) == (False, True)
    job = admin.submit("script", command=["true"])
    assert (job.refresh(wait=2).state, f"{blind.name} {cause}" in job.why()["summary"]) == ("queued", True)
    status, said = helm_test(node)
    assert (status, said.startswith(f"{blind.name} {cause}")) == (1, True)


def test_job_outlives_the_pods_of_redis_and_the_server_and_its_worker_stays_alive(node, start_worker):
    worker = start_worker("cpu").await_ready()
    admin_of(node).drain(worker.name)
    inputs, there = {"data": __file__}, {"labels": {"rack": "7"}}
    job = admin_of(node).submit("script", command=["true"], inputs=inputs, resources=there)
    node.redis.remove()
    assert (node.server.passes("readinessProbe"), node.server.passes("livenessProbe")) == (False, True)
    assert node.server.terminate() == 0
    node.server.remove()
    eventually(lambda: "cannot reach Redis" in worker.probe("readinessProbe")[1], longest_pause=1)
    worker.container.exec_run(["sh", "-c", "touch -d '1 hour ago' /var/lib/gpuyard/workers/*/beat"])
    eventually(lambda: worker.passes("livenessProbe"), longest_pause=1)

    node.redis = node.start("gpuyard-redis", name="next-redis").await_ready()
    node.server = node.start("gpuyard-server", name="next-server").await_ready()
    admin_of(node).drain(worker.name, False)
    assert story(admin_of(node).job(job.id).wait(60)) == [([worker.name], None)]


def test_worker_that_hangs_fails_its_liveness_probe(start_worker):
    worker = start_worker("cpu").await_ready()
    worker.container.exec_run(["sh", "-c", "kill -STOP -1; touch -d '1 hour ago' /var/lib/gpuyard/workers/*/beat"])
    assert not worker.passes("livenessProbe")
    worker.container.exec_run(["sh", "-c", "kill -CONT -1"])


def test_redis_needs_its_password_which_is_in_no_command_line(node):
    probe = node.redis.main["readinessProbe"]["exec"]["command"]
    assert node.redis.container.exec_run(["env", "-u", "REDISCLI_AUTH", *probe]).exit_code == 1
    for pod in (node.redis, node.server):
        listed = json.dumps(pod.container.top()["Processes"])
        assert ("server" in listed, node.release.secret("gpuyard", "redis-password") in listed) == (True, False)


def test_redis_refuses_a_password_that_would_break_the_url(node):
    release = copy.deepcopy(node.release)
    release.all("Secret")["gpuyard"]["data"]["redis-password"] = base64.b64encode(b"a/b").decode()
    with Node(release, node.images) as other:
        status, said = other.start("gpuyard-redis").finish()
    assert (status, "must be letters and digits" in said) == (2, True)


def test_pool_scales_from_zero_and_back(node, admin, start_worker):
    (trigger,) = node.release.all("ScaledObject")["gpuyard-pool-gpu"]["spec"]["triggers"]
    authentication = node.release.all("TriggerAuthentication")[trigger["authenticationRef"]["name"]]
    (secret,), scaler = authentication["spec"]["secretTargetRef"], trigger["metadata"]

    def wanted():
        path = scaler["url"].removeprefix(node.release.variables("gpuyard-test")["GPUYARD_URL"])
        return ask(node, path, secret).json()[scaler["valueLocation"]] / int(scaler["targetValue"])

    assert wanted() == 0
    job = admin.submit("script", command=["true"], resources={"gpus": 1})
    assert "pool gpu" in job.why()["summary"]
    eventually(lambda: wanted() == 1)
    cards = node.volume("cards", f"echo '{json.dumps({'gpus': [A100]})}' > cards.json")
    worker = start_worker("gpu", "--simulate=/cards/cards.json", mounts=[Mount("/cards", cards)])
    assert story(job.wait(120)) == [([worker.name], None)]
    eventually(lambda: wanted() == 0)


def test_job_whose_pod_is_deleted_goes_on_in_another(admin, start_worker):
    first = start_worker("cpu").await_ready()
    job = admin.submit("script", command=UNTIL_THE_SECOND_ATTEMPT, resources={"device": "cpu"}, max_attempts=1)
    await_line(job, "started")
    assert first.terminate() == 0
    second = start_worker("cpu")
    assert job.wait(120).state == "succeeded"
    assert [workers for workers, _ in story(job)] == [[first.name], [second.name]]


def test_service_monitor_can_read_the_metrics(node):
    (endpoint,) = node.release.all("ServiceMonitor")["gpuyard"]["spec"]["endpoints"]
    assert "# TYPE gpuyard_" in ask(node, endpoint["path"], endpoint["authorization"]["credentials"]).text


def test_users_script_runs_in_the_pools_image_and_cannot_touch_what_is_the_workers(node, admin, start_worker):
    node.volume("data", "echo shared > rows")
    start_worker("team").await_ready()
    program = """
import os
rights = {"/etc/gpuyard/secrets/hub/key": os.R_OK, "/var/lib/gpuyard": os.W_OK}
rights |= {"/home/gpuyard": os.X_OK, "/tmp": os.W_OK}
print(open(os.environ["GPUYARD_INPUTS"] + "/data/rows").read().strip(), *map(os.access, rights, rights.values()))
"""
    spec = {
        "command": ["python", "-c", program],
        "image": node.images.name("worker-cpu"),
        "resources": {"mounts": ["data"]},
    }
    with Client(url_of(node), admin.create_token("someone")["token"]) as user:
        assert "shared False False False True" in user.submit("script", **spec).wait(60).logs()
    assert "shared True True True True" in admin.submit("script", **spec).wait(60).logs()
