"""What the operators refuse, and that they write nothing when they do."""

import numpy as np
import pytest

import pydnn
from pydnn import (
    AddDesc,
    BatchNormDesc,
    ConcatDesc,
    ConvDesc,
    InnerProductDesc,
    InvalidArguments,
    L2NormDesc,
    PoolDesc,
    ReluDesc,
    ReorderDesc,
    SoftmaxDesc,
    Unimplemented,
)
from tests.support.child import run_child
from tests.support.operators import assert_close, inputs_of, md, pd_of, run

X, W, ONES = md(2, 4, 6, 6), md(4, 4, 3, 3), np.ones(3)
FUSED = ConvDesc(X, W, padding=1, with_scale=True, with_bias=True, with_residual=True)
DESCS = [
    FUSED,
    InnerProductDesc(X, md(5, 144), with_bias=True),
    PoolDesc("max", X, kernel=1),
    BatchNormDesc(X),
    ReluDesc(X),
    AddDesc(X, X),
    ConcatDesc([X, X]),
    SoftmaxDesc(X),
    L2NormDesc(X),
    ReorderDesc(X, "acdb"),
]
every_operator = pytest.mark.parametrize("desc", DESCS, ids=lambda desc: type(desc).__name__)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConvDesc(md(2, 4), W), "src: expected at least 3 axes"),
        (lambda: ConvDesc(md(2, 0, 6, 6), W), "src: expected no empty axis"),
        (lambda: ConvDesc(X, md(4, 4, 3)), "weights: expected 4 axes"),
        (lambda: ConvDesc(X, md(4, 3, 3, 3)), r"weights: expected shape \(4, 4, 3, 3\)"),
        (lambda: ConvDesc(X, md(4, 4, 0, 3)), "weights: expected no empty axis"),
        (lambda: ConvDesc(X, W, md(2, 4, 6, 6)), r"dst: expected shape \(2, 4, 4, 4\)"),
        (lambda: ConvDesc(X, W, groups=3), "groups: expected a divisor"),
        (lambda: ConvDesc(X, W, groups=0), "groups: expected"),
        (lambda: ConvDesc(X, W, strides=0), "strides: expected"),
        (lambda: ConvDesc(X, W, strides=1.5), "strides: expected"),
        (lambda: ConvDesc(X, W, strides=2**63), "strides: expected at most"),
        (lambda: ConvDesc(X, W, strides=(1, 1, 1)), "strides: expected one value or 2"),
        (lambda: ConvDesc(X, W, dilations=0), "dilations: expected"),
        (lambda: ConvDesc(X, W, dilations=3), "src: expected room for a window that spans 7"),
        (lambda: ConvDesc(X, W, padding=-1), "padding: expected"),
        (lambda: ConvDesc(X, W, padding="same"), "padding: expected"),
        (lambda: ConvDesc(X, W, padding=None), "padding: expected"),
        (lambda: ConvDesc(X, W, padding=[(1, 1, 1), 0]), "padding: expected a number or"),
        (lambda: ConvDesc(X, W, padding=2**40, strides=2**40), "src: expected at most"),
        (lambda: PoolDesc("max", X, kernel=1, dilations=2**30), "src: expected at most"),
        (lambda: ConvDesc(X, W, relu="no"), "relu: expected"),
        (lambda: InnerProductDesc(X, md(144, 5)), r"weights: expected shape \(144, 144\) or"),
        (lambda: PoolDesc("min", X), "kind: .*max"),
        (lambda: PoolDesc("max", X, kernel=0), "kernel: expected"),
        (lambda: PoolDesc("max", X, kernel=7), "src: expected room"),
        (lambda: PoolDesc("avg", X, padding=1), "padding: expected 0 without a kernel"),
        (lambda: BatchNormDesc(md(4)), "src: expected at least 2 axes"),
        (lambda: BatchNormDesc(X, epsilon=-1), "epsilon: expected"),
        (lambda: L2NormDesc(X, epsilon=np.nan), "epsilon: expected"),
        (lambda: SoftmaxDesc(X, axis=4), "axis: expected -4 to 3"),
        (lambda: SoftmaxDesc(X, axis=-5), "axis: expected"),
        (lambda: AddDesc(X, md(1, 4, 6, 6)), "src_1: expected shape"),
        (lambda: ConcatDesc([]), "sources: expected at least one"),
        (lambda: ConcatDesc([X, md(2, 4, 6, 5)]), "src_1: expected shape"),
        (lambda: ConcatDesc([X, md(2)]), "src_1: expected shape"),
        (lambda: ReluDesc(None), "src: expected"),
        (lambda: ReorderDesc(X, "abc"), "tag"),
        (lambda: pydnn.conv_pd(ReluDesc(X)), "desc: expected a ConvDesc, got ReluDesc"),
        (lambda: pydnn.conv_pd(FUSED, impl="fast"), "impl: .*jit"),
        (lambda: pydnn.conv_pd(FUSED, "jit"), "attr: expected"),
        (lambda: pydnn.quantize_filter(np.float32([1, np.inf])), "weights: expected finite"),
        (lambda: pydnn.quantize_filter(np.int8([1])), "weights: expected a floating-point"),
        (lambda: pydnn.fold_batch_norm(ONES, ONES, ONES[:1], ONES), "mean: expected shape"),
        (lambda: pydnn.fold_batch_norm(ONES, ONES, ONES, 0 * ONES), "variance: expected"),
    ],
)
def test_invalid_descriptions(make, message):
    with pytest.raises(InvalidArguments, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConvDesc(md(1, 4, 3, 3, 3), md(4, 4, 1, 1, 1)), "at most two spatial axes"),
        (lambda: PoolDesc("max", md(1, 4, 3, 3, 3)), "at most two spatial axes"),
        (lambda: ReluDesc(np.zeros(3)), "src: expected type f32 or f16, got f64"),
        (lambda: ConvDesc(X, md(4, 4, 3, 3, dtype="u8")), "weights: expected type .* got u8"),
    ],
)
def test_what_is_not_implemented(make, message):
    with pytest.raises(Unimplemented, match=message):
        make()


@every_operator
def test_each_tensor_is_checked_before_anything_is_written(desc):
    pd = pd_of(desc)
    primitive, good = pd.create(), inputs_of(pd) | {"dst": np.full(desc.dst.dims, 7, "f")}
    for name, array in good.items():
        wrong = [array[:-1], array[None], array.astype("d"), array.astype(">f4"), "text"]
        if name not in ("scale", "bias", "residual"):  # None leaves these out
            wrong.append(np.broadcast_to(array, array.shape) if name == "dst" else None)
        for value in wrong:
            for call in primitive.execute, primitive.bind:
                with pytest.raises(InvalidArguments, match=f"^{name}: "):
                    call(**good | {name: value})
    with pytest.raises(InvalidArguments, match="source"):
        primitive.execute(**good, source=good["dst"])
    assert (good["dst"] == 7).all()


@every_operator
def test_dst_is_an_input_only_where_that_is_documented(desc):
    pd = pd_of(desc)
    want = run(desc, impl="ref", **inputs_of(pd))
    is_pointwise = not isinstance(desc, ConvDesc | PoolDesc)
    for name in (name for name in pd.inputs if pd.md(name).dims == want.shape):
        inputs = inputs_of(pd)
        with pytest.raises(InvalidArguments, match=f"dst: .*{name}"):
            run(desc, **inputs, dst=inputs[name][::-1])
        if is_pointwise or name == "residual":
            assert_close(run(desc, **inputs, dst=inputs[name]), want)
        else:
            with pytest.raises(InvalidArguments, match="dst: expected memory of its own"):
                run(desc, **inputs, dst=inputs[name])


def test_weights_packed_for_something_else():
    dense, grouped = ConvDesc(X, W), ConvDesc(md(2, 8, 6, 6), W, groups=2)
    packed = pydnn.reorder(np.ones(W.dims, "f"), pd_of(grouped).md("weights"))
    with pytest.raises(InvalidArguments, match="weights: expected weights packed for ungrouped"):
        run(dense, src=np.ones(X.dims, "f"), weights=packed)


def test_an_int8_filter_has_one_scale_and_keeps_it():
    desc = ConvDesc(X, md(*W.dims, dtype="s8"))
    with pytest.raises(InvalidArguments, match="weights_scales: expected one scale"):
        pd_of(desc, pydnn.Attr(weights_scales=[1, 2, 3, 4]))
    attr = pydnn.Attr(weights_scales=2)
    packed = pydnn.reorder(np.ones(W.dims, "f"), pd_of(desc, attr).md("weights"), attr)
    with pytest.raises(InvalidArguments, match=r"weights: .* other scales"):
        run(desc, pydnn.Attr(weights_scales=3), src=np.ones(X.dims, "f"), weights=packed)


def test_far_windows_give_the_result_or_a_memory_error_and_never_a_crash():
    run_child("""
        x, w = np.ones((1, 4, 3, 3), "f"), np.ones((4, 4, 3, 3), "f")

        def peak(pd, **args):
            return pd.create().execute(src=x, **args)["dst"].max()

        for far in (2**25, 2**25), (2**40, 1), (1, 2**40):
            for name in "strides", "dilations":
                window = {"padding": far, name: far}
                taps = 9 if name == "strides" else 3 if 1 in far else 1
                depthwise = pydnn.ConvDesc(x, w[:, :1], groups=4, **window)
                assert peak(pydnn.conv_pd(depthwise), weights=w[:, :1]) == taps
                pool = pydnn.PoolDesc("max", x, kernel=3, **{"strides": 1} | window)
                assert peak(pydnn.pool_pd(pool)) == 1
                try:  # it makes a padded copy
                    dense = pydnn.conv_pd(pydnn.ConvDesc(x, w, **window))
                    assert peak(dense, weights=w) == 4 * taps
                except MemoryError:
                    pass
    """)
