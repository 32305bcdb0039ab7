"""oneDNN's programming model for Python, recurrent networks first."""

from pydnn.core.attr import Attr
from pydnn.core.errors import Error, InvalidArguments, Unimplemented
from pydnn.core.memory import MemoryDesc
from pydnn.core.reorder import reorder
from pydnn.core.settings import get_num_threads, set_num_threads
from pydnn.core.version import VERSION
from pydnn.rnn.desc import RnnDesc
from pydnn.rnn.pd import rnn_bwd_pd, rnn_fwd_pd

__version__ = VERSION

__all__ = [
    "Attr",
    "Error",
    "InvalidArguments",
    "MemoryDesc",
    "RnnDesc",
    "Unimplemented",
    "get_num_threads",
    "reorder",
    "rnn_bwd_pd",
    "rnn_fwd_pd",
    "set_num_threads",
]
