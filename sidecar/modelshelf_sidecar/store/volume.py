"""What the cache needs of its volume, and what that volume's errors mean."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..contract.errors import BadRequest, CacheFull, ModelShelfError
from ..contract.owner import lacks_flock

VOLUME_FULL = (errno.ENOSPC, errno.EDQUOT)


def check_volume(locked: Path, spare: Path) -> None:
    """Some network and bucket mounts accept a flock and enforce none, or have no hard links."""
    with open(locked, "rb") as second:
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError as error:
            raise lacks_flock(locked.parent, error.strerror) from None
        else:
            raise lacks_flock(locked.parent, "it grants one lock twice")
    try:
        spare.unlink(missing_ok=True)
        os.link(locked, spare)
        spare.unlink()
    except OSError as error:
        if error.errno not in (*VOLUME_FULL, errno.ENOENT, errno.EACCES):
            raise BadRequest(
                f"the volume of {locked.parent} has no hard links ({error.strerror}), by which "
                "models share files: choose a cache folder on a local disk"
            ) from None


def explained(error: OSError | UnicodeEncodeError) -> ModelShelfError:
    if isinstance(error, UnicodeEncodeError):
        return BadRequest(
            f"{error.object!a:.300} cannot be a file's name in the sidecar's locale, whose "
            f"encoding is {error.encoding}: start it with LC_ALL=C.UTF-8, and name files in UTF-8"
        )
    if error.errno in VOLUME_FULL:
        return CacheFull(
            "the cache folder's volume is full although the budget is not: "
            "free space there, and keep --disk-budget within what the volume has"
        )
    return ModelShelfError(
        f"cannot write to the cache folder: {error}; check its volume, and restart the sidecar"
    )


@contextmanager
def explained_disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeEncodeError) as error:
        raise explained(error) from error
