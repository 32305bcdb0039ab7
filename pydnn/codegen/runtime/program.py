"""Programs: trees of kernel calls, which the thread team walks in native code.

A primitive's whole call is one program, so loops over time and the division of work among threads
are plain Python data, and kernels need to know about neither.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pydnn.codegen.compile import Call, Kernel
from pydnn.core.settings import MAX_THREADS

Node: TypeAlias = "Call | Repeat | Parallel"


class Repeat(NamedTuple):
    """Run `body` at `turns` steps that lie `stride` apart, from `ahead` of the current one on.

    Steps from `limit` on are left out. The outermost current step is 0.
    """

    body: Sequence[Node]
    turns: int
    stride: int = 1
    limit: int = 1 << 62
    backwards: bool = False
    ahead: int = 0


class Parallel(NamedTuple):
    """Shares of work that may run at the same time. All end before the next node begins.

    Thread i prefers share i, so the same share of successive nodes meets a warm cache. Any thread
    may take any share, though, and one thread may run them all in any order. Inside a share
    everything runs on one thread.
    """

    shares: Sequence[Sequence[Node]]


class Tag(enum.IntEnum):
    """An encoded node is its size in words, a tag or else a kernel's address, and then:"""

    REPEAT = 1
    """turns, stride, limit, backwards, ahead, and the nodes of the body."""
    PARALLEL = 2
    """n, n + 1 offsets from this node that bound the shares, and their nodes."""


class Program:
    """A list of nodes, encoded as words."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.width = 1
        """The most threads that it can use."""
        self.kernels: set[Kernel] = set()
        """Held, because the words point into their code."""
        words = [0]
        self._encode(nodes, words, is_shared=_has_parallel(nodes))
        words[0] = len(words)
        self.words = np.array(words, np.int64)

    def _encode(self, nodes: Sequence[Node], words: list[int], is_shared: bool) -> None:
        """Where `is_shared`, every thread walks the nodes, so a bare call becomes a share."""
        for node in nodes:
            start = len(words)
            if is_shared and not _has_parallel([node]):
                node = Parallel([[node]])
            if isinstance(node, Call):
                self.kernels.add(node.kernel)
                words += 0, node.kernel.address
                node.kernel.encode(node.arguments, words, self.kernels)
            elif isinstance(node, Repeat):
                words += 0, Tag.REPEAT, *node[1:]
                self._encode(node.body, words, is_shared)
            else:
                self._encode_parallel(node.shares, words, is_shared)
            words[start] = len(words) - start

    def _encode_parallel(
        self, shares: Sequence[Sequence[Node]], words: list[int], is_shared: bool
    ) -> None:
        if len(shares) > MAX_THREADS:  # the team has only so many flags
            shares = [
                [node for share in shares[first::MAX_THREADS] for node in share]
                for first in range(MAX_THREADS)
            ]
        if is_shared:
            self.width = max(self.width, len(shares))
        start = len(words)
        words += 0, Tag.PARALLEL, len(shares), *[0] * (len(shares) + 1)
        for index, share in enumerate([*shares, []]):
            words[start + 3 + index] = len(words) - start
            self._encode(share, words, is_shared=False)


def parallel(shares: Sequence[Sequence[Node]]) -> list[Node]:
    """`Parallel`, unless there is only one share."""
    return [Parallel(shares)] if len(shares) > 1 else [node for share in shares for node in share]


def side_by_side(lists: Sequence[Sequence[Node]]) -> list[Node]:
    """Run independent lists of nodes at the same time.

    Lists that are parallel inside must all have the same structure. They go in lockstep.
    """
    if len(lists) < 2 or not _has_parallel(lists[0]):
        return parallel(lists)
    merged: list[Node] = []
    for nodes in zip(*lists, strict=True):
        if isinstance(nodes[0], Repeat):
            bodies = [node.body for node in nodes if isinstance(node, Repeat)]
            merged.append(nodes[0]._replace(body=side_by_side(bodies)))
        else:
            groups = [node.shares if isinstance(node, Parallel) else [[node]] for node in nodes]
            merged.append(Parallel([share for shares in groups for share in shares]))
    return merged


def _has_parallel(nodes: Sequence[Node]) -> bool:
    return any(
        isinstance(node, Parallel) or (isinstance(node, Repeat) and _has_parallel(node.body))
        for node in nodes
    )
