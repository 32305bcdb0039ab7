"""PyTorch's recurrent modules, computed by the RNN primitive. Needs `pip install torch`."""

from pydnn.torch.conversion import convert
from pydnn.torch.modules import AUGRU, GRU, LSTM, RNN

__all__ = ["AUGRU", "GRU", "LSTM", "RNN", "convert"]
