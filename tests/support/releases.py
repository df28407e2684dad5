"""The code of earlier releases, from the project's own history."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

# Add each release's commit here. tests/compatibility then holds today's code to it.
RELEASES = ["6a1300748763c1b3e572263ad18106723e00c6ac"]

ROOT = Path(__file__).parents[2]
_PACKAGES = {"sidecar": "modelshelf_sidecar", "predictor": "modelshelf"}


class Code:
    """A source tree. A process that has the variables in `env` runs it, as do its children."""

    def __init__(self, root):
        self.root = Path(root)
        self.env = {"PYTHONPATH": os.pathsep.join(str(self.root / part) for part in _PACKAGES)}
        for part, package in _PACKAGES.items():
            compileall.compile_dir(self.root / part, quiet=2)
            # Were the installed code to win, every comparison would be of today with today.
            code = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
            found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | self.env)
            assert Path(found.decode().strip()).is_relative_to(self.root), found


def extract(commit, folder):
    """Returns the folder, with that commit's two packages in it."""
    archive = subprocess.run(["git", "archive", commit, *_PACKAGES], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, (
        f"the git history lacks {commit}: work in a full clone, or run `git fetch --unshallow` "
        f"({archive.stderr.decode().strip()})"
    )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
