"""Writes the fixture of today's store format: `python -m tests.durability.make_fixture`.

Once a format has been released, its fixture must never be made again.
"""

import base64
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

from gpuyard import Client
from gpuyard_core.store.connection import FORMAT
from tests.support import Yard, eventually

SUCCEEDS = """
    echo "a line of the log"; cd "$GPUYARD_OUTPUTS"; mkdir -p größe/deep; touch empty
    tee copy.txt größe/deep/twin.txt < "$GPUYARD_INPUTS/data" > /dev/null
"""
FAILS = 'cd "$GPUYARD_CHECKPOINTS"; cat state || { echo step-3 > state; echo half > "$GPUYARD_OUTPUTS/half"; exit 3; }'
RESUMES = """
    cd "$GPUYARD_CHECKPOINTS"; rows="$GPUYARD_OUTPUTS/rows.txt"
    [ -e state ] || { echo "row 1" > "$rows"; echo step-7 > state; ln -s state last; echo started; sleep 300; }
    echo "row 2" >> "$rows"; cp state "$GPUYARD_OUTPUTS"
"""
OF_TREES = 'cp -R "$GPUYARD_INPUTS/data" "$GPUYARD_OUTPUTS/folder"; cat weights.txt > model.pt'
POINTS = np.array([[0, 0], [0, 1], [1, 0], [50, 50], [50, 51], [51, 50]], "float32")


def fill(yard):
    """Returns what a later version should find."""
    token, revoked = (yard.client.create_token(name)["token"] for name in ("ada", "bob"))
    yard.client.revoke_token("bob")
    ada = Client(yard.url, token)
    (yard.folder / "data.txt").write_text("an uploaded file\n")
    upload = ada.upload(yard.folder / "data.txt")

    def run(name, script, **more):
        return ada.submit("script", command=["sh", "-c", script], name=name, **more)

    elsewhere = {"resources": {"labels": {"zone": "later"}}, "wait_for_hardware": True}
    model = ada.submit("kmeans", data=POINTS, clusters=2, seed=1, name="model").wait(120)
    kept = run("succeeded", SUCCEEDS, inputs={"data": upload}, tags=["kept"]).wait(120)
    run("failed", FAILS, max_attempts=1).wait(120)
    twins = {"a": f"{kept.id}/copy.txt", "b": f"{kept.id}/größe/deep/twin.txt"}
    run("chained", 'cd "$GPUYARD_INPUTS"; cat a b', inputs=twins, **elsewhere)
    (folder := yard.folder / "folder").mkdir()
    (folder / "deep").mkdir()
    (folder / "weights.txt").write_text("weights\n")
    (folder / "deep" / "link").symlink_to("../weights.txt")
    trees = run("trees", OF_TREES, inputs={"data": folder, "code": folder}).wait(120)
    folders = {"sent": folder, "made": f"{trees.id}/folder"}
    run("folders", 'cd "$GPUYARD_INPUTS"; cat sent/deep/link made/deep/link', inputs=folders, **elsewhere)
    run("cancelled", "true", **elsewhere).cancel()
    swept = ada.sweep("script", {"x": [1]}, command=["echo", "{x}"], name="swept").wait(120)
    run("queued", "true", **elsewhere)
    running = run("running", RESUMES)
    run("waiting", 'cat "$GPUYARD_INPUTS/state"', inputs={"state": f"{running.id}/state"})
    eventually(lambda: running.checkpoints == ["last", "state"] and running.logs(), 120)
    return {
        "token": token,
        "revoked": revoked,
        "upload": upload,
        "sweep": swept.id,
        "points": POINTS.tolist(),
        "labels": model.load("labels.npy").tolist(),
        "jobs": {job.data["name"]: [job.id, job.state] for job in ada.jobs()},
        "outputs": {job.id: job.data["outputs"] for job in ada.jobs() if job.ended},
        "logs_to_come": {"chained": 2 * "an uploaded file\n", "folders": 2 * "weights\n"},
    }


def commands(redis):
    """Those that would make each key again. In their words, a character stands for a byte."""
    for name in sorted(redis.scan_iter()):
        # These would have lapsed by the time that the store is opened.
        if name in (b"gy:leader", b"gy:boots"):
            continue
        match redis.type(name):
            case b"string":
                yield ["SET", name, redis.get(name)]
            case b"hash":
                yield ["HSET", name, *(word for pair in redis.hgetall(name).items() for word in pair)]
            case b"set":
                yield ["SADD", name, *sorted(redis.smembers(name))]
            case b"list":
                yield ["RPUSH", name, *redis.lrange(name, 0, -1)]
            case b"zset":
                scored = redis.zrange(name, 0, -1, withscores=True)
                yield ["ZADD", name, *(word for member, score in scored for word in (repr(score), member))]
            case b"stream":
                for entry, fields in redis.xrange(name):
                    yield ["XADD", name, entry, *(word for pair in fields.items() for word in pair)]


def stored(storage):
    for path in sorted(path for path in storage.rglob("*") if path.is_file()):
        data, name = path.read_bytes(), str(path.relative_to(storage))
        if len(data) < 2000:
            yield {"path": name, "bytes": data.decode("latin-1")}
        else:
            yield {"path": name, "zlib": base64.b64encode(zlib.compress(data, 9)).decode()}


def main():
    target = Path(__file__).with_name(f"format{FORMAT}")
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder), lease=30).up("--no-worker") as yard:
        yard.add_worker("earlier", "--cpus", "2")
        (target / "expected.json").write_text(json.dumps(fill(yard)) + "\n")
        yard.cli("backup", yard.folder / "backup").check_returncode()
        storage, backup = stored(yard.home / "storage"), stored(yard.folder / "backup")
        for name, items in {"redis": commands(yard.redis()), "storage": storage, "backup": backup}.items():
            lines = (json.dumps(item, default=lambda word: word.decode("latin-1")) + "\n" for item in items)
            (target / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
