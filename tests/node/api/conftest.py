import pytest

from tests.node.api.served import serving


@pytest.fixture
async def api(tmp_path):
    async with serving(tmp_path) as served:
        yield served
