"""PyTorch's recurrent modules on pydnn's kernels. Needs `pip install torch`."""

from pydnn.torch.cells import GRUCell, LSTMCell, RNNCell
from pydnn.torch.conversion import convert, revert
from pydnn.torch.modules import AUGRU, GRU, LSTM, RNN
from pydnn.torch.scanning.entry import scan

__all__ = [
    "AUGRU",
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "convert",
    "revert",
    "scan",
]
