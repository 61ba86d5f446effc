"""The compose stack on the real engine, as a project of its own."""

import json
import os
import subprocess

from gpuyard import Client
from tests.docker.engine import engine, unique_name
from tests.support import START_SECONDS, eventually
from tests.support.programs import free_port, program


class Stack:
    def __init__(self, images, folder):
        self.images, self.folder, self.name, self.port = images, folder, unique_name(), free_port()
        self._ports = {"GPUYARD_PORT": str(self.port), "GPUYARD_REDIS_PORT": str(free_port())}
        self.settings = {}

    def __enter__(self):
        # Stands for the office's network. An opened stack is published there, and not on every interface.
        self.office = engine().networks.create(f"{self.name}-office")
        self.office.reload()
        self.address = self.office.attrs["IPAM"]["Config"][0]["Gateway"]
        self._override({})
        return self

    def __exit__(self, *_):
        self.compose("--profile", "*", "down", "--volumes", "--remove-orphans", "--timeout", "0")
        self.office.remove()

    def compose(self, *arguments, check=True):
        files = ["--file", "compose.yaml", "--file", self.folder / "override.json", "--env-file", os.devnull]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GPUYARD_", "COMPOSE_"))}
        done = subprocess.run(
            [program("docker-compose"), "--project-name", self.name, *files, *arguments],
            env=inherited | self._ports | {"GPUYARD_TAG": self.images.tag} | self.settings,
            cwd=self.images.folder,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def up(self, services=None, check=True, **settings):
        """`services` are merged over the stack's, and `settings` take the place of the last ones."""
        self.settings = settings
        self._override(services or {})
        done = self.compose("up", "--detach", "--wait", "--remove-orphans", "--no-build", check=check)
        if not done.returncode:
            login = json.loads(self.exec("server", "cat", "/var/lib/gpuyard/client.json"))
            url = f"https://{self.address}" if "GPUYARD_HOST" in settings else "http://127.0.0.1"
            self.client = Client(f"{url}:{self.port}", login["token"], login.get("fingerprint"))
        return done

    def _override(self, services):
        published = {"com.docker.network.bridge.host_binding_ipv4": self.address}
        # The name of a container that is gone is not asked for outside. A first check comes only after an interval.
        common = {"dns": ["127.0.0.1"], "healthcheck": {"interval": "4s"}}
        # Short leases, so that a lost worker's job moves on in seconds.
        services = {"redis": {}, "server": {"environment": {"GPUYARD_LEASE_SECONDS": "8"}}, "worker-cpu": {}} | services
        compiled = {"volumes": [f"{self.images.kernels}:/var/lib/gpuyard/{name}" for name in ("numba", "root-numba")]}
        merged = {
            name: common | ({} if name in ("redis", "server") else compiled) | own for name, own in services.items()
        }
        for name in merged.keys() - {"redis"}:
            # Each probe starts a Python, which would keep a core a third busy. So it runs only until it has passed.
            probe = f"[ -f /tmp/ready ] || (gpuyard probe {name if name == 'server' else 'worker'} && touch /tmp/ready)"
            merged[name]["healthcheck"] = {"interval": "3s", "test": ["CMD-SHELL", probe]}
        override = {"services": merged, "networks": {"default": {"driver_opts": published}}}
        (self.folder / "override.json").write_text(json.dumps(override))

    def exec(self, service, *command):
        return self.compose("exec", "-T", service, *command).stdout.strip()

    def container(self, service):
        return engine().containers.get(f"{self.name}-{service}-1")

    def await_worker(self, name):
        return eventually(lambda: self.online().get(name), START_SECONDS, longest_pause=0.5)

    def online(self):
        return {worker["name"]: worker for worker in self.client.workers() if worker["state"] == "online"}

    def another_worker(self, name, target="worker-cpu", **more):
        """A service like worker-cpu."""
        service = {
            "extends": {"file": "compose/compose.yaml", "service": "worker-cpu"},
            "image": self.images.name(target),
            "hostname": name,
        }
        return service | more
