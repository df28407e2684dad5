"""A team that releases, overwrites, breaks and rolls back its models."""

import hashlib

from support.helpers import KiB, content

BUSY = ("busy-summed", "busy-plain")  # Each predictor has a call on these at all times.
SIZES = {
    "busy-summed": 300 * KiB,
    "busy-plain": 2500 * KiB,
    "large-plain": 16500 * KiB,
    **{f"cold{n}-{kind}": 2200 * KiB for n in range(3) for kind in ("summed", "plain")},
}
KEPT_VERSIONS = 3


def weights(label, size):
    """A file that says what it is, and shows any byte that is not its own."""
    payload = content(label, 64 * KiB) * (size // (64 * KiB))
    return f"{label} {hashlib.sha256(payload).hexdigest()}\n".encode() + payload


class Publisher:
    def __init__(self, bucket, chance):
        self._bucket, self._chance, self._serial = bucket, chance, 0
        self.published = set()  # the labels that may be answered with
        self._versions = {name: [] for name in SIZES}
        for name in SIZES:
            self.release(name)

    def act(self):
        name = self._chance.choice([*SIZES, *BUSY])
        acts = [self.release, self.overwrite, self.roll_back, self.follow_highest, self.spoil]
        self._chance.choice(acts)(name)

    def release(self, name):
        return self._upload(name, self._new_version(name))

    def overwrite(self, name):
        self._upload(name, self._chance.choice(self._versions[name]))

    def roll_back(self, name):
        self._bucket.put({f"{name}/LATEST": str(self._chance.choice(self._versions[name]))})

    def follow_highest(self, name):
        self._bucket.delete(f"{name}/LATEST")

    def spoil(self, name):
        flaw = self._chance.choice(["unloadable", "unready", "mismatched"])
        if flaw == "mismatched" and name.endswith("plain"):
            flaw = "unloadable"
        in_place = flaw != "unready" and self._chance.random() < 0.3
        version = self._chance.choice(self._versions[name]) if in_place else self._new_version(name)
        self._upload(name, version, flaw)

    def _new_version(self, name):
        versions = self._versions[name]
        versions.append(max(versions, default=0) + 1)
        if len(versions) > KEPT_VERSIONS:
            folder = f"{name}/{versions.pop(0)}"
            self._bucket.delete(
                *(f"{folder}/{f}" for f in ("READY", "w", "tag", "SHA256SUMS", "base"))
            )
        return versions[-1]

    def _upload(self, name, version, flaw="sound"):
        self._serial += 1
        label = f"{name}:{version}:{self._serial}:{flaw}"
        files = {"base": content("base", 100 * KiB), "w": weights(label, SIZES[name])}
        if name.endswith("summed"):  # Only these can tell two files of one release apart.
            files["tag"] = label.encode()
            sums = {file: hashlib.sha256(data).hexdigest() for file, data in files.items()}
            sums["w"] = "0" * 64 if flaw == "mismatched" else sums["w"]
            files["SHA256SUMS"] = "".join(f"{digest}  {file}\n" for file, digest in sums.items())
        if flaw == "sound":
            self.published.add(label)
        for file in self._chance.sample(sorted(files), len(files)):
            self._bucket.put({f"{name}/{version}/{file}": files[file]})
        if flaw != "unready":
            self._bucket.put({f"{name}/{version}/READY": ""})
        return label
