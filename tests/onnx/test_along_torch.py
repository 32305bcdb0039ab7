"""Offline models in the styles that are published, as both of PyTorch's exporters write them."""

import io

import numpy as np
import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
support = pytest.importorskip("tests.support.onnx_models")
causal = pytest.importorskip("tests.support.causal_models")
nn, F = torch.nn, torch.nn.functional


class Separator(nn.Module):
    """Chomped dilated convolutions, with norms over all the past."""

    shape = (2, 1, 400)

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(1, 8, 16, 8), nn.ConvTranspose1d(8, 1, 16, 8)
        self.convs = nn.ModuleList(nn.Conv1d(8, 8, 3, 1, 2 * d, d, 8) for d in (1, 4, 16))

    def forward(self, x):
        y = bands = self.down(x).relu()
        for conv in self.convs:
            y = y + conv(y)[:, :, : -conv.padding[0]]
            counts = torch.arange(1, y.shape[2] + 1, dtype=y.dtype) * y.shape[1]
            mean, square = (z.sum(1, keepdim=True).cumsum(2) / counts for z in (y, y * y))
            y = (y - mean) / (square - mean * mean + 1e-2).sqrt()
        return self.up(bands * y.sigmoid())


class DualPath(nn.Module):
    """Convolutions over time and frequency, and a recurrence along each."""

    shape = (2, 2, 40, 17)

    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(2, 6, (2, 3), (1, 2)), nn.LayerNorm((8, 6))
        self.intra = nn.GRU(6, 3, bidirectional=True, batch_first=True)
        self.inter = nn.LSTM(6, 6, 2, batch_first=True)
        self.up = nn.ConvTranspose2d(12, 2, (2, 3), (1, 2))

    def forward(self, x):
        skip = self.down(F.pad(x, (0, 0, 1, 0)))
        B, C, T, bands = skip.shape
        y = skip.permute(0, 2, 3, 1)
        y = y + self.norm(self.intra(y.reshape(B * T, bands, C))[0].reshape(B, T, bands, C))
        y = self.inter(y.transpose(1, 2).reshape(B * bands, T, C))[0].reshape(B, bands, T, C)
        return x * self.up(torch.cat([y.permute(0, 3, 2, 1), skip], 1))[:, :, 1:].tanh()


class WaveUnet(nn.Module):
    """Strided convolutions without padding, and skips that are cropped to fit."""

    shape = (1, 1, 300)

    def __init__(self):
        super().__init__()
        self.downs = nn.ModuleList([nn.Conv1d(1, 8, 8, 4), nn.Conv1d(4, 8, 8, 4)])
        self.ups = nn.ModuleList([nn.ConvTranspose1d(4, 4, 8, 4), nn.ConvTranspose1d(4, 1, 8, 4)])
        self.mix = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(x := F.glu(down(x), 1))
        x = self.mix(x)
        for up in self.ups:
            x = up(x + skips.pop()[..., : x.shape[2]])
        return x


class Codec(nn.Module):
    """Borders that repeat or mirror the signal, a pool, and upsampling."""

    shape = (1, 2, 120)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(2, 4, 7), nn.Conv1d(4, 4, 3, dilation=3)

    def forward(self, x):
        x = F.avg_pool1d(F.elu(self.first(F.pad(x, (6, 0), "replicate"))), 2)
        return F.interpolate(self.second(F.pad(x, (3, 3), "reflect")), scale_factor=2)


class Spotter(nn.Module):
    """A centred spectrogram, and frames that are stacked in pairs."""

    shape = (1, 1, 640)

    def __init__(self):
        super().__init__()
        self.window, self.head = nn.Buffer(torch.hann_window(64)), nn.Linear(66, 5)

    def forward(self, x):
        bins = torch.stft(x[:, 0], 64, 16, window=self.window, return_complex=False)
        frames = bins.square().sum(3).add(0.1).log().transpose(1, 2)[:, 1:]
        return self.head(frames.reshape(1, -1, 66)).transpose(1, 2)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", [Separator, DualPath, WaveUnet, Codec, Spotter])
def test_a_stream_equals_the_module(kind, dynamo):
    torch.manual_seed(0)
    module, x, file = kind().eval(), torch.randn(kind.shape), io.BytesIO()
    if dynamo:
        free = {"dynamic_shapes": [{2: torch.export.Dim.AUTO}], "verbose": False}
        data = torch.onnx.export(module, (x,), input_names=["x"], **free).model_proto
    else:
        torch.onnx.export(
            module, (x,), file, input_names=["x"], dynamic_axes={"x": [2]}, dynamo=False
        )
        data = file.getvalue()
    stream = support.InferenceSession(data).stream(along={"x": 2})
    for frames in x.shape[2], x.shape[2] - 3 * (kind is not Spotter):
        cuts = [*np.sort(np.random.default_rng(0).integers(frames, size=30)), frames]
        got = causal.joined(stream, {"x": x.numpy()}, {"x": 2}, cuts, [2])
        support.assert_same(got, [module(x[:, :, :frames]).detach().numpy()], 2e-4)
