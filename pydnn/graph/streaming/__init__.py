"""From a graph over whole sequences to one that takes them a piece at a time, with states.

lengths     sizes as functions of the whole length
signals     values that run along time, and the states that hold their past
flow        what the nodes have become so far
frames, windows, ends, recurrences      what each kind of operator makes of signals
rules       which of those a node falls under
derivation  the pass

A *pulse* is the fewest frames of input after which every signal has advanced by whole frames. A
call takes some pulses, and all its states have fixed shapes and begin as zeros. So a signal that
looks ahead lags behind by a constant *delay*, and its first frames are filler.
"""

from pydnn.graph.streaming.derivation import Streamed, Streamer, Track
from pydnn.graph.streaming.flow import NotCausal
from pydnn.graph.streaming.lengths import TIME
from pydnn.graph.streaming.signals import END, POSITION

__all__ = ["END", "POSITION", "TIME", "NotCausal", "Streamed", "Streamer", "Track"]
