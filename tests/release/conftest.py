import pytest

from tests.release.pins import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of one release's archive and pins."""
    return request.param
