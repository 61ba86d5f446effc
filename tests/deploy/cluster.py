"""A real kube-apiserver and etcd on loopback. No kubelet runs, so a pod is only ever a record."""

import json
import secrets
import ssl
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy.chart import CHART, Release, helm
from tests.support import eventually
from tests.support.programs import free_port, program

# Each would wait for a controller that is not running.
_WITHOUT = "StorageObjectInUseProtection,TaintNodesByCondition"
_CUSTOM = {"ScaledObject": "keda.sh/v1alpha1", "TriggerAuthentication": "keda.sh/v1alpha1"}
_CUSTOM |= {"ServiceMonitor": "monitoring.coreos.com/v1"}


@dataclass
class Account:
    """What a pod gets with its service account."""

    folder: Path
    variables: dict


def path_of(each):
    """The collection that an object belongs to."""
    group = f"/apis/{each['apiVersion']}" if "/" in each["apiVersion"] else "/api/v1"
    kind = each["kind"].lower()
    plural = kind[:-1] + "ies" if kind.endswith("y") else kind + ("es" if kind.endswith("s") else "s")
    namespace = each["metadata"].get("namespace")
    return f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"


def record(kind, name, namespace=None, version="v1", labels=None, **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def pod_from(template, name, namespace):
    return record("Pod", name, namespace, labels=template["metadata"]["labels"], spec=template["spec"])


class Cluster:
    def __init__(self, folder):
        self.folder, self.port, self._started = folder, free_port(), []
        self.kubeconfig, self._authority = folder / "kubeconfig", folder / "apiserver.crt"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            process.kill()
            process.wait()
        for log in sorted(self.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()[-1500:]}")

    def _run(self, name, *flags):
        with (self.folder / f"{name}.log").open("a") as log:
            self._started.append(subprocess.Popen([program(name), *flags], env={}, stdout=log, stderr=log))
        return self._started[-1]

    def _start(self):
        etcd, peer, url = (f"127.0.0.1:{port}" for port in (free_port(), free_port(), self.port))
        self._run(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls=http://{etcd}",
            f"--advertise-client-urls=http://{etcd}",
            f"--listen-peer-urls=http://{peer}",
            f"--initial-advertise-peer-urls=http://{peer}",
            f"--initial-cluster=default=http://{peer}",
        )
        token, key = secrets.token_hex(16), self.folder / "accounts.key"
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        key.write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*form))
        server = self._run(
            "kube-apiserver",
            f"--etcd-servers=http://{etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--disable-admission-plugins={_WITHOUT}",
        )

        def ready():
            assert server.poll() is None, "kube-apiserver has ended"
            with suppress(OSError, httpx.TransportError):
                verify, headers = (
                    ssl.create_default_context(cafile=self._authority),
                    {"Authorization": f"Bearer {token}"},
                )
                self.http = httpx.Client(base_url=f"https://{url}", verify=verify, headers=headers, trust_env=False)
                return self.http.get("/readyz").is_success
            return False

        eventually(ready, 120)
        self.http.timeout = 60
        place = {"server": f"https://{url}", "certificate-authority": str(self._authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))
        self._add_what_examples_need()

    def _add_what_examples_need(self):
        """KEDA's and Prometheus's kinds take any spec here, so they check nothing in it."""
        self.create(record("RuntimeClass", "nvidia", version="node.k8s.io/v1", handler="nvidia"))
        for kind, group_version in _CUSTOM.items():
            (group, version), plural = group_version.split("/"), f"{kind.lower()}s"
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
            spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            definition = record("CustomResourceDefinition", f"{plural}.{group}", version="apiextensions.k8s.io/v1")
            self.create(definition | {"spec": spec | {"versions": versions}})
        paths = [f"/apis/{group_version}/{kind.lower()}s" for kind, group_version in _CUSTOM.items()]
        eventually(lambda: all(self.http.get(path).is_success for path in paths))

    @contextmanager
    def running(self, name, *flags):
        """Another part of the control plane, which listens nowhere."""
        process = self._run(name, f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false", *flags)
        try:
            yield
        finally:
            process.kill()
            process.wait()

    def create(self, each):
        response = self.http.post(path_of(each), json=each, params={"fieldValidation": "Strict"})
        assert response.is_success, response.text
        return response.json()

    def find(self, each):
        """The object as the cluster has it, or None."""
        response = self.http.get(f"{path_of(each)}/{each['metadata']['name']}")
        return None if response.status_code == 404 else response.raise_for_status().json()

    def delete(self, each):
        self.http.delete(f"{path_of(each)}/{each['metadata']['name']}").raise_for_status()

    def namespace(self, level="restricted"):
        name = f"yard-{secrets.token_hex(4)}"
        self.create(record("Namespace", name, labels={"pod-security.kubernetes.io/enforce": level}))
        return name

    def helm(self, namespace, *arguments, **options):
        return helm(*arguments, "--namespace", namespace, kubeconfig=self.kubeconfig, **options)

    def deploy(self, namespace, values, verb="install"):
        """Installs or upgrades the release gpuyard. Returns it, with its `notes`."""
        done = json.loads(self.helm(namespace, verb, "gpuyard", CHART, "--output=json", values=values).stdout)
        release = Release("\n---\n".join([done["manifest"], *(hook["manifest"] for hook in done["hooks"])]))
        release.notes = done["info"]["notes"]
        return release

    def account(self, namespace, name):
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
        granted = self.http.post(f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token", json=request)
        folder = self.folder / f"{namespace}-{name}"
        folder.mkdir()
        (folder / "token").write_text(granted.raise_for_status().json()["status"]["token"])
        (folder / "ca.crt").write_text(self._authority.read_text())
        (folder / "namespace").write_text(namespace)
        return Account(folder, {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.port)})
