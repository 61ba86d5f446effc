"""Makes folders, and compares them."""

import hashlib
import stat


def fill(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def describe(folder, times=True):
    """By path: a link's target, or else the mode, the time and a file's checksum."""
    found = {}
    for path in folder.rglob("*"):
        about = path.lstat()
        if path.is_symlink():
            found[str(path.relative_to(folder))] = str(path.readlink())
        else:
            checksum = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            found[str(path.relative_to(folder))] = (stat.filemode(about.st_mode), times and about.st_mtime_ns, checksum)
    return found
