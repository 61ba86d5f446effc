"""A git clone of the working tree as it is now, which a test may change and build from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.programs import program

ROOT = Path(__file__).parents[2]


class Clone:
    def __init__(self, folder):
        self.folder = folder
        listed = self.git("-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        self.git("init", "--quiet")
        (folder / ".git/info/exclude").write_text(".venv\n")
        (folder / ".venv").symlink_to(sys.prefix)
        self.commit()

    def git(self, *arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output([program("git"), *who, *arguments], cwd=self.folder, text=True)

    def commit(self):
        """Returns the tag that its images are to have."""
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", os.urandom(8).hex())
        self.tag = f"0.1.0-g{self.git('rev-parse', 'HEAD')[:10]}"
        return self.tag

    def make(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
        command = [program("make"), "--silent", *arguments]
        return subprocess.run(command, env=inherited | variables, cwd=self.folder, capture_output=True, text=True)
