import os
import sys
from pathlib import Path

import pytest

from gpuyard import Client
from tests.support import Yard, await_line, eventually
from tests.support.programs import need_root, program


class Stack(Yard):
    """The worker `host` may make namespaces, and the worker `pod` may not. Both offer the mount `team`."""

    def owner(self, role="user", name=None):
        made = self.client.create_token(f"t-{os.urandom(4).hex()}", role, name)
        client = Client(self.url, made["token"])
        client.name = made["owner"]
        return client

    def start_script(self, client, script, on="host", **more):
        resources = {"labels": {"name": on}, "mounts": ["team"], "cpus": 1}
        return client.submit("script", command=["sh", "-c", script], resources=resources, **more)

    def said(self, client, script, on="host"):
        """The words that it has printed."""
        job = self.start_script(client, script, on).wait(60)
        assert job.state == "succeeded", (job.failure, job.logs())
        return job.logs().split()

    def hold(self, client, script, on="host"):
        """A job that has run this script, and stays."""
        job = self.start_script(client, f"{script}\necho holding; exec sleep 600", on)
        await_line(job, "holding")
        return job

    def launch(self, name):
        arguments = ["--cpus", "3", "--label", f"name={name}", "--mount", f"team={self.folder / 'team'}"]
        plain = self.command
        if name == "pod":
            enter = [sys.executable, str(Path(__file__).with_name("as_in_a_pod.py")), str(self.folder / "tmp")]
            self.command = [program("unshare"), "--pid", "--fork", "--kill-child", *enter, str(self.folder), *plain]
        login = {"GPUYARD_URL": self.url, "GPUYARD_TOKEN": self.token}
        self.launch_worker(name, *arguments, GPUYARD_HOME=str(self.folder / name), **login)
        self.command = plain


@pytest.fixture(scope="package")
def _stack(tmp_path_factory):
    need_root("running a script as another user")
    folder = tmp_path_factory.mktemp("isolation")
    folder.chmod(0o755)
    for name in ("team", "tmp"):
        (folder / name).mkdir()
        (folder / name).chmod(0o1777)
    with Stack(folder, lease=30, GPUYARD_CACHE_SIZE="4MiB", GPUYARD_MAX_PROCESSES="50").up("--no-worker") as stack:
        for name in ("host", "pod"):
            stack.launch(name)
        for name in stack.workers:
            stack.await_worker(name)
        yield stack


@pytest.fixture
def stack(_stack):
    yield _stack
    for job in list(_stack.client.jobs(state="running")):
        job.cancel()
    eventually(lambda: not any(map(_stack.job_processes, _stack.workers)))
