import json

import pytest

from gpuyard.errors import UsageError
from gpuyard.sdk.spec_file import read_spec

YAML = """\
kind: kmeans
name: Zürich
inputs:
  data: points.csv
params:
  clusters: 10
  tolerance: 0.0001
  standardize: true
  ignore: ["no"]
"""
SPEC = {
    "kind": "kmeans",
    "name": "Zürich",
    "inputs": {"data": "points.csv"},
    "params": {"clusters": 10, "tolerance": 1e-4, "standardize": True, "ignore": ["no"]},
}
JSON = json.dumps(SPEC, indent=2, ensure_ascii=False)
VARIANTS = {
    "clean.yaml": YAML,
    "crlf and bom.yml": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16.yaml": YAML.encode("utf-16"),
    "markers and comments.yaml": f"# nightly\n---\n{YAML}\n...\n",
    "exponent.yaml": YAML.replace("0.0001", "1e-4"),
    "leading zero.yaml": YAML.replace("10", "010"),
    "capitals.yaml": YAML.replace("true", "True"),
    "column named no.yaml": YAML.replace('"no"', "no"),
    "empty sections.yaml": YAML + "resources:\ntags:\n",
    "json.yaml": JSON,
    "clean.json": JSON,
    "tabs and crlf.JSON": JSON.replace("  ", "\t").replace("\n", "\r\n"),
    "bom.json": JSON.encode("utf-8-sig"),
    "utf-16.json": JSON.encode("utf-16"),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_spec(tmp_path / name)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_spec(tmp_path, name):
    assert read(tmp_path, name, VARIANTS[name]) == {
        **SPEC,
        "inputs": {"data": tmp_path / "points.csv"},
        "resources": {},
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", YAML + "  clusters: 20\n", "'clusters' is given twice"),
        ("a.json", JSON.replace('"name"', '"kind"'), "'kind' is given twice"),
        ("a.yaml", YAML.replace("  data", "\tdata"), "line 4"),
        ("a.json", JSON.replace("]", "],"), "line 1[34]"),
        ("a.yaml", f"{YAML}---\n{YAML}", "another document"),
        ("a.yaml", "- kmeans\n", "should be a job spec"),
        ("a.yaml", "kind: !!python/name:os.system\n", "python/name"),
        ("a.json", "[" * 100_000, "Cannot read"),
    ],
    ids=range(8),
)
def test_spec_that_cannot_be_read_says_why(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, name, content)
