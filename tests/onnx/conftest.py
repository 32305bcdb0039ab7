import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("tests.support.onnx_models").reseed()
