"""The networks that are built from the operators, against PyTorch."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.child import run_child

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def resnet18(example):
    pytest.importorskip("huggingface_hub")
    return example("resnet18")


def torch_logits(torch, weights, images):
    F, w = torch.nn.functional, {name: torch.tensor(array) for name, array in weights.items()}

    def conv_and_norm(x, conv, norm, stride, padding):
        y = F.conv2d(x, w[f"{conv}.weight"], stride=stride, padding=padding)
        parts = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(y, *(w[f"{norm}.{part}"] for part in parts))

    x = F.max_pool2d(conv_and_norm(torch.tensor(images), "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for name in (f"layer{layer}.{block}" for layer in "1234" for block in "01"):
        shrinks = f"{name}.downsample.0.weight" in w
        y = conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks, 1).relu()
        y = conv_and_norm(y, f"{name}.conv2", f"{name}.bn2", 1, 1)
        if shrinks:
            x = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


@pytest.mark.parametrize("shape", [(1, 3, 224, 224), (2, 3, 97, 130)])
def test_resnet18_equals_pytorch(torch, resnet18, shape):
    weights, rng = resnet18.published_weights(), np.random.default_rng(0)
    network = resnet18.ResNet18(weights, shape)
    for spread in 1, 0.3:  # the second call finds the first one's activations
        images = rng.normal(0, spread, shape).astype("f")
        want = torch_logits(torch, weights, images)
        assert want.std() > 1
        np.testing.assert_allclose(network(images), want, rtol=0, atol=1e-3)


def test_resnet18_prints_the_likeliest_classes(torch, resnet18, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["resnet18.py"])
    resnet18.main()
    images = resnet18.normalized(resnet18.chessboard())
    (logits,) = torch_logits(torch, resnet18.published_weights(), images)
    printed = [int(entry.split(":")[0]) for entry in capsys.readouterr().out.split(",")]
    assert printed == np.argsort(-logits)[:5].tolist()

    np.save(tmp_path / "floats.npy", images)
    monkeypatch.setattr(sys, "argv", ["resnet18.py", str(tmp_path / "floats.npy")])
    with pytest.raises(SystemExit, match=r"expected uint8 .* got float32"):
        resnet18.main()


def test_conv_gru_equals_pytorch_and_never_imports_it(torch, example, tmp_path):
    export = example("conv_gru_export")
    torch.manual_seed(0)
    model, features = export.Classifier().eval(), torch.randn(3, 40, 51)
    with torch.no_grad():
        # A new batch norm does nothing, and a new dense layer hardly tells the classes apart.
        for vector in (*model.norm.parameters(), model.norm.running_mean, model.norm.running_var):
            vector.uniform_(0.2, 1.5)
        model.dense.weight *= 10
        want = model(features).numpy()
    paths = [str(tmp_path / name) for name in ("model.safetensors", "in.npy", "out.npy")]
    export.save_file(model.state_dict(), paths[0])
    np.save(paths[1], features.numpy())
    done = run_child(f"""
        sys.path.insert(0, {str(EXAMPLES)!r})
        import conv_gru
        model, features, out = {paths!r}
        np.save(out, conv_gru.Classifier(model, (3, 40, 51))(np.load(features)))
        sys.argv = ["conv_gru.py", model, features]
        conv_gru.main()
        assert "torch" not in sys.modules
    """)
    np.testing.assert_allclose(np.load(paths[2]), want, rtol=0, atol=1e-5)
    assert done.stdout.splitlines() == [f"class {p.argmax()}: {p.max():.1%}" for p in want]


def test_conv_gru_runs_what_the_export_writes(torch, example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example.py", str(tmp_path / "model.safetensors")])
    example("conv_gru_export").main()
    example("conv_gru").main()
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == ["class "] * 2
