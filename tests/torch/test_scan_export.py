"""Under an exporter, a scan is one loop of a free length."""

# ruff: noqa: E402

import io
import itertools

import pytest

torch = pytest.importorskip("torch")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore", "error:pydnn.torch.scan"),
]

from torch import nn
from torch.testing import assert_close

import pydnn.onnx
from pydnn.torch import scan

H = 4


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.norm = kind, nn.Linear(2 * H, 2 * H), nn.LayerNorm(2 * H)

    def step(self, h, x):
        h = torch.zeros_like(x) if h is None else h
        z = self.norm(self.linear(torch.cat([h, x], 1))).view(x.shape[0], 2, H)
        h = torch.lerp(h, z[:, 0].tanh(), z[:, 1].sigmoid() * self.norm.weight[:H].sigmoid())
        return h, {"h": h, "peak": h.amax(1)}

    def forward(self, xs, h):
        lengths = (xs[:, :, 0] > -0.5).sum(0) if self.kind == "ragged" else None
        first = None if self.kind == "unsettled" else h
        last, ys = scan(self.step, first, xs, self.kind == "reverse", lengths)
        return last + h, ys["h"], ys["peak"]


def arguments(steps, rows):
    return torch.randn(steps, rows, H), torch.randn(rows, H)


def free_sizes():
    steps, rows = torch.export.Dim("steps", min=4), torch.export.Dim("rows")
    return {0: steps, 1: rows}, {0: rows}


KINDS = ["plain", "reverse", "unsettled", "ragged"]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_onnx(kind, dynamo, tmp_path):
    model, path = Model(kind).eval(), str(tmp_path / "cell.onnx")
    axes = {"dynamic_axes": {"xs": {0: "steps", 1: "rows"}, "h": {0: "rows"}}}
    sizes = {"dynamic_shapes": free_sizes()} if dynamo else axes
    torch.onnx.export(model, arguments(5, 3), path, input_names=["xs", "h"], dynamo=dynamo, **sizes)
    assert sum(node.op_type in ("Scan", "Loop") for node in onnx.load(path).graph.node) == 1
    sessions = onnxruntime.InferenceSession(path), pydnn.onnx.InferenceSession(path)
    for session, given in itertools.product(sessions, [arguments(9, 2), arguments(4, 7)]):
        got = session.run(None, {"xs": given[0].numpy(), "h": given[1].numpy()})
        assert_close([*map(torch.tensor, got)], [*model(*given)])


@pytest.mark.parametrize("kind", KINDS)
def test_torch_export(kind):
    model, file, given = Model(kind), io.BytesIO(), arguments(9, 2)
    torch.export.save(
        torch.export.export(model, arguments(5, 3), dynamic_shapes=free_sizes()), file
    )
    file.seek(0)
    assert_close(torch.export.load(file).module()(*given), model(*given))


def test_each_step_draws_and_fills_tensors_of_its_own():
    def step(h, x):
        out = torch.ones(3, H)
        out[:, :2] += x[:, :2]
        return h + out, torch.randn(3, H)

    xs, h = arguments(9, 3)
    last, noise = torch.jit.trace(
        lambda xs, h: scan(step, h, xs), arguments(5, 3), check_trace=False
    )(xs, h)
    assert_close(last, h + 9 + xs.sum(0) * (torch.arange(H) < 2))
    assert noise.std(0).min() > 0.1


def test_an_impure_step_is_unrolled_after_a_warning():
    module = nn.Identity()
    module.time = 0

    def step(h, x):
        module.time += 1
        return h + module.time * x, h

    xs, h = arguments(3, 2)
    with pytest.warns(RuntimeWarning, match="its length is fixed"):
        traced = torch.jit.trace(lambda xs, h: scan(step, h, xs), (xs, h), check_trace=False)
    assert_close(traced(xs, h)[0], h + xs[0] + 2 * xs[1] + 3 * xs[2])
