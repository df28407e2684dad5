"""Images built by buildah, and run without an engine: as processes, chrooted, under their uid."""

import json
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from .helpers import write
from .kubernetes import DEPLOY, tool


@dataclass
class Image:
    root: Path
    config: dict
    programs: list = field(default_factory=list)  # folders of this machine that it has besides

    def with_programs(self, *folders, **env):
        """Stands for an image that cannot be pulled."""
        path = ":".join([*(f"{folder}/bin" for folder in folders), "/usr/bin"])
        variables = [
            f"{name}={value}" for name, value in {"PATH": path, "HOME": "/tmp", **env}.items()
        ]
        return Image(self.root, {"Env": variables}, list(folders))


class Builder:
    """`base` is a tar of a system with Python, which stands for the image python:slim."""

    def __init__(self, folder, buildah, base):
        store = "--root", folder / "store", "--runroot", folder / "run"
        self._command = buildah, *store, "--storage-driver", "overlay"
        own = {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}
        policy = {"default": [{"type": "reject"}], "transports": own}  # Nothing is pulled.
        write(folder, {".config/containers/policy.json": json.dumps(policy)})
        helpers = Path(buildah).parent.parent / "lib/podman"
        self._env = {"HOME": str(folder), "CONTAINERS_HELPER_BINARY_DIR": str(helpers)}
        container = self._buildah("from", "scratch")
        self._buildah("add", container, base, "/")
        self._buildah("config", "--env", "PATH=/usr/local/bin:/usr/bin", container)
        self._buildah("commit", container, "base")
        self.base = self._mounted("base")

    def build(self, dockerfile, target="", **arguments):
        flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        flags += "--build-arg=PYTHON_IMAGE=localhost/base", f"--target={target}", "--quiet"
        flags += "--isolation=chroot", "--pull=never", "--layers"
        flags += "--ulimit=nofile=4096", "--ulimit=nproc=4096"  # Its own may be over the machine's.
        return self._mounted(self._buildah("build", *flags, "-f", dockerfile, DEPLOY.parent))

    def stop(self):
        self._buildah("rm", "--all")
        self._buildah("rmi", "--all", "--force")

    def _mounted(self, image):
        config = json.loads(self._buildah("inspect", "--type=image", image))["OCIv1"]["config"]
        return Image(
            Path(self._buildah("mount", self._buildah("from", "--pull=never", image))), config
        )

    def _buildah(self, *arguments):
        return tool(*self._command, *arguments, env=self._env).stdout.strip()


class Container:
    """`mounts` has, by its path inside, each source and whether it is read-only."""

    def __init__(self, image, env, mounts, log, user=None):
        self.image, self._log = image, log
        self._env = [*image.config.get("Env", ()), *(f"{k}={v}" for k, v in env.items())]
        self._mounts = mounts | {str(folder): (folder, True) for folder in image.programs}
        self._user = user or image.config["User"].partition(":")[0]

    def start(self, command=None, args=None):
        config = self.image.config
        words = [*(command or config.get("Entrypoint") or ()), *(args or ())]
        words += () if command or args else config["Cmd"]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._inside(words), stdout=log, stderr=log, start_new_session=True
            )
        return self

    def run(self, *command):
        return subprocess.run(self._inside(command), capture_output=True, text=True, timeout=60)

    @property
    def log(self):
        return self._log.read_text()

    def _inside(self, command):
        """Its root is always read-only."""
        root = self.image.root
        steps = [["mount", "--bind", root, root], ["mount", "-t", "proc", "proc", root / "proc"]]
        steps.append(["mount", "--rbind", "/dev", root / "dev"])
        for path, (source, is_read_only) in self._mounts.items():
            target = root / path.lstrip("/")
            steps.append(["mkdir", "-p", target if source.is_dir() else target.parent])
            steps.append(["touch", target])
            steps.append(["mount", "--bind", "-o", "ro" if is_read_only else "rw", source, target])
        (root / "root").chmod(0o755)  # A program of this machine's may lie there.
        steps.append(["mount", "-o", "remount,bind,ro", root])
        enter = f"--root={root}", f"--wd={self.image.config.get('WorkingDir') or '/'}"
        enter += f"--setuid={self._user}", f"--setgid={self._user}"
        steps.append(["exec", "unshare", *enter, "env", "-i", *self._env, *command])
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        return ["unshare", "--mount", "sh", "-ec", script]
