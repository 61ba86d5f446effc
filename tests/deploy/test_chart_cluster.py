"""The chart on a real control plane."""

import re

import pytest

from tests.deploy.chart import CHART, container, example, render
from tests.deploy.cluster import Cluster, path_of, pod_from, record
from tests.support import Yard, await_line, eventually
from tests.support.samples import HOLD

SECRET, CLAIM = "Secret", "PersistentVolumeClaim"
NFS = {"name": "data", "source": {"nfs": {"server": "nfs.example.com", "path": "/data"}}}
HOST_PATH = {"name": "data", "source": {"hostPath": {"path": "/data"}}}
# Every option that the other values leave alone.
OTHERS = {
    "image": {"pullSecrets": ["pull"], "tag": "1"},
    "existingSecret": "own",
    "pools": [{"name": "1", "gpus": 1, "build": "sm86", "gpuResource": "nvidia.com/mig-1g.5gb", "volumes": [NFS]}],
    "poolDefaults": {"podLabels": {"a": "b"}, "podAnnotations": {"a": "b"}, "env": [{"name": "A", "value": "1"}]},
    "server": {"replicas": 3, "podDeletionCost": False, "serviceAccountAnnotations": {"a": "b"}},
    "storage": {"volume": {"accessMode": "ReadWriteMany", "storageClass": "shared"}},
    "redis": {"external": {"existingSecret": "redis", "ca": True, "workerUrl": True}},
    "networkPolicy": {"serverFrom": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


def installed(release):
    return [each for each in release.objects if each["kind"] != "Pod"]


def kept(cluster, release):
    """What must outlive upgrades: which objects the claims and the Secret are, and what the Secret holds."""
    found = [cluster.find(each) for each in release.all(SECRET, CLAIM).values()]
    return [(each["metadata"]["uid"], each.get("data")) for each in found]


@pytest.mark.parametrize("values", [{}, example("three-pools")], ids=["defaults", "three-pools"])
def test_secrets_and_volumes_outlive_upgrade_uninstall_and_reinstall(cluster, values):
    namespace = cluster.namespace("baseline")
    release = cluster.deploy(namespace, values)
    before = kept(cluster, release)

    newer = values | {"image": values.get("image", {}) | {"tag": "next"}}
    server = cluster.deploy(namespace, newer, "upgrade").all("Deployment")["gpuyard-server"]
    assert cluster.find(server)["spec"]["template"]["spec"]["containers"][0]["image"].endswith(":next")
    assert kept(cluster, release) == before

    cluster.helm(namespace, "uninstall", "gpuyard")
    assert {each["kind"] for each in installed(release) if cluster.find(each)} == {SECRET, CLAIM}

    cluster.deploy(namespace, values)
    assert all(map(cluster.find, installed(release)))
    assert kept(cluster, release) == before


def test_upgrade_can_change_pools_and_strategy_and_go_back(cluster):
    namespace = cluster.namespace("baseline")
    default_pool = cluster.deploy(namespace, {}).all("Deployment")["gpuyard-pool-gpu"]
    scaler = cluster.deploy(namespace, example("three-pools"), "upgrade").all("ScaledObject")["gpuyard-pool-vision"]
    assert (bool(cluster.find(default_pool)), bool(cluster.find(scaler))) == (False, True)
    cluster.deploy(namespace, {}, "upgrade")
    assert (bool(cluster.find(default_pool)), bool(cluster.find(scaler))) == (True, False)


def test_reinstall_is_refused_when_jobs_were_kept_and_their_files_were_not(cluster):
    namespace = cluster.namespace()
    claims = cluster.deploy(namespace, {}).all(CLAIM)
    cluster.helm(namespace, "uninstall", "gpuyard")
    cluster.delete(claims["gpuyard-storage"])
    refused = cluster.helm(namespace, "install", "gpuyard", CHART, values={}, check=False)
    assert "delete gpuyard-redis to start afresh" in refused.stderr
    cluster.delete(claims["gpuyard-redis"])
    cluster.deploy(namespace, {})


def test_secrets_rendered_without_the_cluster_cannot_replace_those_in_use(cluster):
    first, second = (render({}).all(SECRET)["gpuyard"] for _ in range(2))
    first["metadata"]["namespace"] = second["metadata"]["namespace"] = cluster.namespace()
    cluster.create(first)
    assert "immutable" in cluster.http.put(f"{path_of(second)}/gpuyard", json=second).json()["message"]


@pytest.mark.parametrize(
    ("values", "needs"),
    [
        ({}, {}),
        (example("kind"), {}),
        (example("three-pools"), {"gpuyard-pool-vision": "baseline"}),
        (OTHERS, {"gpuyard-pool-1": "baseline"}),
        ({"pools": [{"name": "a", "volumes": [HOST_PATH]}]}, {"gpuyard-pool-a": "privileged"}),
    ],
    ids=["defaults", "kind", "three-pools", "others", "host-path"],
)
def test_each_pod_passes_its_pod_security_level_and_no_stricter_one(cluster, values, needs):
    levels = ["restricted", "baseline", "privileged"]
    namespace = cluster.namespace()
    release = cluster.deploy(namespace, values)
    assert {"gpuyard-server", "gpuyard-test"} < set(release.pods)
    for level in levels:
        labels = {"pod-security.kubernetes.io/enforce": level}
        cluster.http.put(f"/api/v1/namespaces/{namespace}", json=record("Namespace", namespace, labels=labels))
        for name, template in release.pods.items():
            pod = pod_from(template, name, namespace)
            admitted = levels.index(level) >= levels.index(needs.get(name, "restricted"))
            expected = '"kind":"Pod"' if admitted else f'violates PodSecurity \\"{level}'

            def dry_run(pod=pod):
                return cluster.http.post(path_of(pod), json=pod, params={"dryRun": "All", "fieldValidation": "Strict"})

            # Admission learns of the namespace's new level a moment later.
            eventually(lambda expected=expected, dry_run=dry_run: expected in dry_run().text)
    assert f"needs the Pod Security level {next(iter(needs.values()), 'restricted')}," in release.notes


def test_notes_say_which_pools_run_users_scripts_and_where_the_admin_token_is(cluster):
    namespace = cluster.namespace("baseline")
    release = cluster.deploy(namespace, {})
    assert "No pool can run scripts from the `user` role. That takes `isolate: true`" in release.notes
    name, key = re.search(rf'kubectl -n {namespace} get secret (\S+) .*index .data "(\S+)"', release.notes).groups()
    assert release.variables("gpuyard-server")["GPUYARD_ADMIN_TOKEN"] == {"secretKeyRef": {"name": name, "key": key}}
    assert "`user` role run on: vision." in cluster.deploy(namespace, example("three-pools"), "upgrade").notes


def test_scheduler_puts_each_pool_on_the_cards_that_it_supports(cluster):
    cards = ["3.0", "3.7", "5.0", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.1", "13.0", "unlabelled"]
    older = [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["3.0", "5.0", "unlabelled"]}]
    cases = {
        "default": ({}, "5.0 7.0 7.5 8.0 8.6 8.9 9.0 10.0 12.1 unlabelled"),
        "cuda11": ({"build": "cuda11"}, "3.7 5.0 7.0 7.5 8.0 8.6 8.9 9.0 unlabelled"),
        "sm86": ({"build": "sm86"}, "8.6 8.9 unlabelled"),
        "between": ({"capability": {"min": 7.5, "max": "8.6"}}, "7.5 8.0 8.6"),
        "team": ({"image": "team/image:1", "capability": {"min": 9}}, "9.0 10.0 12.1 13.0"),
        "narrowed": ({"matchExpressions": older}, "5.0 unlabelled"),
    }
    namespace = cluster.namespace()
    values = {"pools": [{"name": name, "gpus": 1, **keys} for name, (keys, _) in cases.items()]}
    templates = cluster.deploy(namespace, values).pods
    for card in cards:
        parts = zip(("major", "minor"), card.split("."), strict=True) if "." in card else []
        labels = {f"nvidia.com/gpu.compute.{part}": value for part, value in parts} | {"kubernetes.io/hostname": card}
        room = {"cpu": "99", "memory": "999Gi", "ephemeral-storage": "999Gi", "pods": "99", "nvidia.com/gpu": "8"}
        taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
        cluster.create(record("Node", card, labels=labels, spec={"taints": taints}, status={"capacity": room}))
        for name in cases:
            pod = pod_from(templates[f"gpuyard-pool-{name}"], f"{name}-{card}", namespace)
            cluster.create(pod | {"spec": pod["spec"] | {"nodeSelector": {"kubernetes.io/hostname": card}}})

    def decided():
        pods = cluster.http.get(path_of(pod)).json()["items"]
        return all(each["status"].get("conditions") for each in pods) and pods

    with cluster.running("kube-scheduler"):
        placed = {each["metadata"]["name"] for each in eventually(decided, 60) if each["spec"].get("nodeName")}
    assert placed == {f"{name}-{card}" for name, (_, fitting) in cases.items() for card in fitting.split()}


def test_upgrade_replaces_a_pool_whose_pods_wait_for_cards_and_a_lone_server_can_be_evicted(cluster):
    namespace, values = cluster.namespace(), {"pools": [{"name": "gpu", "gpus": 1, "replicas": 3}]}
    pods = f"/api/v1/namespaces/{namespace}/pods"

    def listed(component, tag):
        found = cluster.http.get(pods, params={"labelSelector": f"app.kubernetes.io/component={component}"}).json()
        return [each for each in found["items"] if each["spec"]["containers"][0]["image"].endswith(tag)]

    def make_ready(pod):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        headers = {"Content-Type": "application/merge-patch+json"}
        path = f"{pods}/{pod['metadata']['name']}"
        cluster.http.patch(f"{path}/status", json={"status": status}, headers=headers).raise_for_status()
        return path

    cluster.deploy(namespace, values | {"image": {"tag": "old"}})
    controllers = "--controllers=deployment,replicaset,disruption"
    with cluster.running("kube-controller-manager", controllers, "--kube-api-qps=500"):
        make_ready(eventually(lambda: listed("worker", "old"), 60)[0])
        cluster.deploy(namespace, values | {"image": {"tag": "new"}}, "upgrade")
        eventually(lambda: len(listed("worker", "new")) == 3 and not listed("worker", "old"))

        (server,) = eventually(lambda: listed("server", "new"))
        eviction, path = record("Eviction", server["metadata"]["name"], namespace, "policy/v1"), make_ready(server)
        budget = record("PodDisruptionBudget", "gpuyard-server", namespace, "policy/v1")
        eventually(lambda: cluster.find(budget)["status"]["currentHealthy"] == 1)
        assert cluster.http.post(f"{path}/eviction", json=eviction).is_success


def test_upgrade_from_a_clone_that_has_built_no_images_keeps_those_that_run(cluster):
    namespace = cluster.namespace()
    cluster.deploy(namespace, {"image": {"tag": "0.1.0-g0123456789"}})
    upgraded = cluster.deploy(namespace, {"pools": [{"name": "more"}]}, "upgrade")
    images = [container(pod)["image"] for name, pod in upgraded.pods.items() if "redis" not in name]
    assert {image.rpartition(":")[2] for image in images} == {"0.1.0-g0123456789"}
    assert "This clone has built none" in upgraded.notes


def test_server_with_the_charts_role_marks_a_busy_pod_as_the_last_to_go(cluster, tmp_path):
    def cost():
        annotations = cluster.find(pod)["metadata"].get("annotations", {})
        return annotations.get("controller.kubernetes.io/pod-deletion-cost")

    namespace = cluster.namespace()
    release = cluster.deploy(namespace, {"pools": [{"name": "cpu"}]})
    account = cluster.account(namespace, release.pods["gpuyard-server"]["spec"]["serviceAccountName"])
    pod = cluster.create(pod_from(release.pods["gpuyard-pool-cpu"], "cpu-1", namespace))
    settings = account.variables | {"GPUYARD_POOLS": release.variables("gpuyard-server")["GPUYARD_POOLS"]}
    with Yard(tmp_path, lease=30, GPUYARD_SERVICE_ACCOUNT=str(account.folder), **settings).up("--no-worker") as yard:
        yard.add_worker("cpu-1", "--pool", "cpu")
        await_line(yard.run(HOLD, tmp_path / "end"), "holding")
        eventually(lambda: int(cost() or 0) > 0)
        (tmp_path / "end").touch()
        eventually(lambda: cost() == "0")
