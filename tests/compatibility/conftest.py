import pytest

from support.releases import RELEASES, ROOT, Code, extract


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return Code(extract(request.param, tmp_path_factory.mktemp("release")))


@pytest.fixture(scope="session")
def today():
    return Code(ROOT)
