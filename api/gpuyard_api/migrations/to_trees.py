"""Format 1 to 2. A job's outputs and checkpoints were records of single files, and become trees over the same files."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import PurePosixPath

from gpuyard_api.server import Server
from gpuyard_api.services import contents
from gpuyard_api.services.trees import inspect
from gpuyard_core.errors import NotFoundError
from gpuyard_core.job import Job, Stored, Tree
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.trees import Entry, write_manifest


def upgrade(server: Server, job_id: str) -> None:
    record = _upgrade_files(server, job_id)
    if record and not record.job.ended:
        inputs = {name: [_as_it_is_now(server, file) for file in files] for name, files in record.inputs.items()}
        if inputs != record.inputs:
            server.store.upgrades.set_inputs(job_id, inputs)


def _upgrade_files(server: Server, job_id: str) -> JobRecord | None:
    try:
        record = server.store.jobs.get(job_id)
    except NotFoundError:
        return None
    old = server.store.upgrades.single_files(job_id)
    if not old.all:
        return record
    # A backup of format 1 has the records of an ended job's checkpoints, and not their files.
    has_checkpoints = all(server.storage.size_of(file.path) is not None for file in old.checkpoints)
    wanted = {f"outputs:{old.committed}:0": old.outputs, "saved": old.checkpoints if has_checkpoints else []}
    trees, used = dict[str, Tree](), set[str]()
    for name, files in wanted.items():
        if files:
            used |= {server.store.contents.add(_scope(record.job), file).path for file in files}
            trees[name] = _tree_of(server, record.job, files).as_kept(listing=name != "saved")
    server.store.upgrades.replace_files(
        job_id, trees, old.fields, [file.path for file in old.all if file.path not in used]
    )
    return record


def _scope(job: Job) -> str:
    """Not the owner's, where the same bytes may already lie at another path."""
    return f"{job.owner}/{job.id}"


def _tree_of(server: Server, job: Job, files: Sequence[Stored]) -> Tree:
    mtime_ns = int((job.ended_at or job.created_at).timestamp()) * 10**9
    folders = {str(folder) for file in files for folder in PurePosixPath(file.name).parents[:-1]}
    entries = [Entry("folder", folder, 0o755, mtime_ns) for folder in folders]
    entries += [Entry("file", f.name, 0o644, mtime_ns, f.size, f.sha256, 0, f.sha256, f.size) for f in files]
    entries.sort(key=lambda entry: entry.path.split("/"))
    with closing(server.storage.receive()) as incoming:
        incoming.write(b"".join(write_manifest(entries)))
        manifest = contents.keep(server, _scope(job), incoming)
    server.store.contents.add_tree(manifest, {file.sha256: file.size for file in files})
    return inspect(entries).tree.model_copy(update={"manifest": manifest})


def _as_it_is_now(server: Server, file: Stored) -> Stored:
    """Of two outputs with the same bytes only one is kept, and an input may have named the other."""
    folder, *rest = file.path.split("/")
    source = _upgrade_files(server, rest[0]) if folder == "jobs" else None
    found = source and server.store.contents.find(_scope(source.job), file.sha256)
    return found.model_copy(update={"name": file.name}) if found else file
