"""A rendered release's pods as containers, each with its own user, capabilities, volumes, limits and probes.

This does a kubelet's part. A volume becomes one of the engine's, and a Service a name on the release's network.
"""

import re
import shlex
import socket
import time

import httpx
from docker.types import Mount
from pydantic import TypeAdapter

from gpuyard_core.units import Size
from tests.deploy.chart import container, selects
from tests.docker.engine import engine, unique_name
from tests.support import START_SECONDS, eventually

parse_size = TypeAdapter(Size).validate_python


class Node:
    def __init__(self, release, images):
        self.release, self.images, self.name = release, images, unique_name()
        self.pods, self._volumes = [], {}

    def __enter__(self):
        self.network = engine().networks.create(self.name)
        return self

    def __exit__(self, *_):
        for pod in list(self.pods):
            pod.remove()
        for volume in self._volumes.values():
            volume.remove()
        self.network.remove()

    def start(self, workload, *more, name=None, mounts=()):
        """`more` are further arguments, and `mounts` what the test adds to the pod's own."""
        self.pods.append(pod := Pod(self, self.release.pods[workload], name or workload))
        pod.start(more, mounts)
        return pod

    def volume(self, name, script="true"):
        """Its name in the engine. A new one is prepared by the script, as root and in the volume."""
        if name not in self._volumes:
            self._volumes[name] = engine().volumes.create(f"{self.name}-{name}")
            mounts = [Mount("/volume", self._volumes[name].name, no_copy=True)]
            as_root = {"user": "0", "working_dir": "/volume", "network_mode": "none", "remove": True}
            engine().containers.run(self.images.name("redis"), ["sh", "-ec", script], mounts=mounts, **as_root)
        return self._volumes[name].name

    def names_of(self, pod):
        services = self.release.all("Service").values()
        selecting = [each["metadata"] for each in services if selects(each["spec"]["selector"], pod)]
        return [f"{each['name']}.{each['namespace']}.svc" for each in selecting]


class Pod:
    def __init__(self, node, template, name):
        self.node, self.template, self.name, self.container = node, template, name, None
        self.spec, self.main = template["spec"], container(template)
        self._security = self.spec["securityContext"]
        self._volumes = {volume["name"]: volume for volume in self.spec["volumes"]}

    def start(self, more, mounts):
        for first in self.spec.get("initContainers", []):
            self.container = self._create(first, [], [])
            self.container.start()
            status, said = self.finish()
            assert status == 0, said
            self.container.remove(v=True)
        self.container = self._create(self.main, more, mounts)
        self.node.network.disconnect(self.container)
        self.node.network.connect(self.container, aliases=self.node.names_of(self.template))
        self.container.start()
        self.container.reload()

    def _create(self, of, more, mounts):
        variables, own = self._variables(of), of["securityContext"]
        command = [_expand(word, variables) for word in (*of["command"], *of.get("args", []))]
        limit = of["resources"].get("limits", {}).get("memory")
        # The engine's own default is the one that this names.
        assert self._security["seccompProfile"] == {"type": "RuntimeDefault"}
        return engine().containers.create(
            of["image"],
            [*command[1:], *more],
            entrypoint=command[:1],
            hostname=self.name,
            environment=variables,
            user=f"{self._security['runAsUser']}:{self._security['runAsGroup']}",
            group_add=[self._security["fsGroup"]] if "fsGroup" in self._security else [],
            read_only=own["readOnlyRootFilesystem"],
            cap_drop=own["capabilities"]["drop"],
            cap_add=own["capabilities"].get("add", []),
            security_opt=[] if own["allowPrivilegeEscalation"] else ["no-new-privileges"],
            mem_limit=limit and parse_size(limit),
            memswap_limit=limit and parse_size(limit),
            mounts=[*map(self._mount, of["volumeMounts"]), *mounts],
            network=self.node.network.name,
            ports={port["containerPort"]: ("127.0.0.1", None) for port in of.get("ports", [])},
            # The name of a pod that is gone is not asked for outside.
            dns=["127.0.0.1"],
            use_config_proxy=False,
        )

    def _variables(self, of):
        variables = {}
        for each in of["env"]:
            match each.get("valueFrom"):
                case {"secretKeyRef": reference}:
                    value = self.node.release.secret(reference["name"], reference["key"])
                case {"fieldRef": {"fieldPath": "metadata.name"}}:
                    value = self.name
                case _:
                    value = _expand(each["value"], variables)
            variables[each["name"]] = value
        return variables

    def _mount(self, mount):
        volume, target = self._volumes[mount["name"]], mount["mountPath"]
        name = f"{self.name}-{volume['name']}"
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return Mount(target, None, "tmpfs", tmpfs_size=parse_size(size), tmpfs_mode=0o1777)
            case {"emptyDir": _}:
                script = "chmod 777 ."
            case {"persistentVolumeClaim": {"claimName": name}}:
                script = "chmod 755 ."
            case {"secret": {"secretName": secret, "defaultMode": mode}}:
                keys = self.node.release.all("Secret")[secret]["data"]
                writes = [f"printf %s {shlex.quote(self.node.release.secret(secret, key))} > {key}" for key in keys]
                script = "; ".join([*writes, f"chmod {mode:o} *"])
        if group := self._security.get("fsGroup"):
            script += f"; chgrp -R {group} .; chmod -R g+rwX .; chmod g+s ."
        source = self.node.volume(name, script)
        return Mount(target, source, read_only=mount.get("readOnly", False), no_copy=True)

    def port(self, name):
        """On this machine's loopback."""
        (number,) = [port["containerPort"] for port in self.main["ports"] if port["name"] == name]
        return int(self.container.ports[f"{number}/tcp"][0]["HostPort"])

    def probe(self, name):
        """Whether it passes, and what it said."""
        match self.main[name]:
            case {"exec": {"command": command}}:
                status, said = self.container.exec_run(command)
                return status == 0, said.decode()
            case {"httpGet": {"path": path, "port": port}}:
                try:
                    response = httpx.get(f"http://127.0.0.1:{self.port(port)}{path}", trust_env=False)
                except httpx.TransportError as error:
                    return False, str(error)
                return response.is_success, response.text
            case {"tcpSocket": {"port": port}}:
                # The engine's proxy accepts any connection, and closes it at once if the container does not.
                with socket.create_connection(("127.0.0.1", self.port(port)), timeout=0.5) as connection:
                    try:
                        return bool(connection.recv(1)), ""
                    except OSError as error:
                        return isinstance(error, TimeoutError), str(error)

    def passes(self, name):
        return self.probe(name)[0]

    def await_ready(self):
        def ready():
            # A probe starts a Python, and a worker's first start is long.
            time.sleep(0.7)
            self.container.reload()
            assert self.container.status == "running", self.log()
            return self.passes("readinessProbe")

        eventually(ready, START_SECONDS)
        return self

    def log(self):
        return self.container.logs().decode()

    def finish(self):
        """Its exit status and all that it printed."""
        return self.container.wait(timeout=120)["StatusCode"], self.log()

    def terminate(self):
        """As when the pod is deleted. Gives its exit status."""
        if hook := self.main.get("lifecycle", {}).get("preStop"):
            assert self.container.exec_run(hook["exec"]["command"]).exit_code == 0
        self.container.stop(timeout=self.spec.get("terminationGracePeriodSeconds", 30))
        return self.finish()[0]

    def remove(self):
        if self.container:
            print(f"--- {self.name}\n{self.log()[-3000:]}")
            self.container.remove(force=True, v=True)
        self.node.pods.remove(self)


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)
