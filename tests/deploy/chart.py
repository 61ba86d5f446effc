"""The Helm chart as rendered."""

import base64
import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.support.programs import program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/gpuyard"


def example(name):
    return yaml.safe_load((ROOT / f"helm/examples/{name}.yaml").read_text())


def helm(*arguments, values=None, kubeconfig=os.devnull, check=True):
    """With `values`, these are given too, with a registry unless they name one."""
    with tempfile.TemporaryDirectory() as home:
        if values is not None:
            image = {"registry": "registry.example.com"} | values.get("image", {})
            Path(home, "values.json").write_text(json.dumps(values | {"image": image}))
            arguments = (*arguments, "--values", f"{home}/values.json")
        variables = {"HOME": home, "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run([program("helm"), *arguments], env=variables, capture_output=True, text=True, timeout=120)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def render(values, release="gpuyard"):
    return Release(helm("template", release, CHART, "--namespace", "yard", values=values).stdout)


class Release:
    def __init__(self, manifests):
        self.objects = [each for each in yaml.safe_load_all(manifests) if each]

    def all(self, *kinds):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] in kinds}

    @property
    def pods(self):
        """Each workload's pod, by the workload's name."""
        workloads = self.all("Deployment", "StatefulSet")
        return {name: each["spec"]["template"] for name, each in workloads.items()} | self.all("Pod")

    def variables(self, pod):
        return {each["name"]: each.get("value", each.get("valueFrom")) for each in container(self.pods[pod])["env"]}

    def secret(self, name, key):
        return base64.b64decode(self.all("Secret")[name]["data"][key]).decode()


def container(pod):
    return pod["spec"]["containers"][0]


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()
