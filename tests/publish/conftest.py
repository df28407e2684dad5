from itertools import count

import pytest

import modelshelf
from support.clouds import Container, GcsBucket
from support.helpers import Folder, write


@pytest.fixture
def store(request, tmp_path):
    """A repository of the kind that the test is given, and else a local one."""
    kind, fixture = getattr(request, "param", "local"), request.getfixturevalue
    if kind == "gcs":
        fixture("gcs_relay")
        return GcsBucket(fixture("gcs"))
    if kind == "azure":
        fixture("azure_relay")
        return Container(f"http://127.0.0.1:{fixture('azurite').port}")
    return fixture("bucket") if kind == "s3" else Folder(tmp_path / "models")


@pytest.fixture
def publish(store, tmp_path):
    """Publishes files, or a word as the one file `w`, as a version of `m`."""
    numbers = count()

    def publish(files, **options):
        files = {"w": files} if isinstance(files, str) else files
        folder = write(tmp_path / f"trained{next(numbers)}", files)
        return modelshelf.publish(folder, f"{store.uri}/m", **options)

    return publish
