"""Arrays that change behind a bound call, that poison a narrow type, or that cannot be had."""

import sys

import numpy as np
import pytest

from pydnn.testing.data import generate
from tests.support.child import run_child
from tests.support.rnn import each_impl, infer, small

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a child's memory is capped")


def test_lengths_that_another_thread_changes_during_a_call():
    run_child("""
        pd, args = problem(T=8, MB=6, DIC=32, with_lengths=True)
        lengths = args["lengths"] = np.int32([8, 3, 5, 0, 8, 1])
        call = pd.create().bind(**args)
        want = call()["dst_layer"].copy()
        def keep_spoiling():
            while True:
                for length in (2**30, 3, -(2**30), 3):
                    lengths[1] = length
                    time.sleep(0)
        threading.Thread(target=keep_spoiling, daemon=True).start()
        sys.setswitchinterval(1e-6)
        ran = refused = 0
        while min(ran, refused) < 500:
            try:
                assert (call()["dst_layer"] == want).all()
                ran += 1
            except pydnn.InvalidArguments:
                refused += 1
    """)


def test_lengths_are_checked_again_on_each_bound_backward_call():
    run_child("""
        pd, args = problem(T=4, MB=2, DIC=32, with_lengths=True)
        args["lengths"] = np.int32([4, 2])
        fwd_pd = pydnn.rnn_fwd_pd(pd.desc, "forward_training")
        dst = fwd_pd.create().execute(**args)
        backward = pydnn.rnn_bwd_pd(fwd_pd).create()
        call = backward.bind(**args, **dst, diff_dst_layer=dst["dst_layer"])
        gradients = call()
        want = gradients["diff_bias"].copy()
        args["lengths"][1] = 5
        try:
            call()
            sys.exit("it ran")
        except pydnn.InvalidArguments as error:
            assert "lengths" in str(error) and (gradients["diff_bias"] == want).all()
    """)


def test_a_problem_too_large_for_memory_raises_and_leaves_the_process_usable():
    run_child("""
        pd, args = problem(T=1)
        want = pd.create().execute(**args)["dst_layer"]
        huge = pydnn.RnnDesc.from_sizes("gru", T=2**26, MB=1, SLC=64, DIC=256)
        x = np.broadcast_to(args["src_layer"], huge.src_layer.dims)
        for prop in ("forward_inference", "forward_training"):
            try:
                pydnn.rnn_fwd_pd(huge, prop).create().execute(**args | {"src_layer": x})
                sys.exit("it ran")
            except MemoryError:
                assert (pd.create().execute(**args)["dst_layer"] == want).all()
    """)


@each_impl
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_nan_stays_in_its_row_in_16_bits(dtype, impl):
    """Products take channels in pairs, so an odd count must not borrow from the next row."""
    desc = small("lbr_gru", MB=9, dtype=dtype)
    inputs = generate(desc).inputs
    clean = infer(desc, inputs, impl)["dst_layer"].astype(float)
    inputs["src_layer"][1, 4, 0] = np.nan
    clean[1:, 4] = np.nan
    np.testing.assert_array_equal(infer(desc, inputs, impl)["dst_layer"].astype(float), clean)
