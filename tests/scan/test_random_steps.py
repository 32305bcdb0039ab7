"""Both passes of random steps, on generated code, against the plain loop in f64."""

import pytest

import pydnn
from pydnn.codegen.host import current_isa
from pydnn.testing import check_scan
from tests.support.breadth import seeds
from tests.support.random_steps import random_desc


@pytest.mark.parametrize("is_swept", [False, True])
@pytest.mark.parametrize("seed", seeds(12))
def test_a_random_step(seed, is_swept):
    desc = random_desc(seed, current_isa().lanes, is_swept=is_swept)
    assert pydnn.scan_fwd_pd(desc, "forward_training").impl_name.startswith("jit")
    report = check_scan(desc, seed)
    assert report, f"{desc}\n{report}"
