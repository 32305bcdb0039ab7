import pytest

import pydnn


@pytest.fixture
def threads(request):
    before = pydnn.get_num_threads()
    pydnn.set_num_threads(request.param)
    yield
    pydnn.set_num_threads(before)
