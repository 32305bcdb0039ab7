"""What is wrong with one pass of a user's kernels: where, and by which usual mistake."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.testing.mistakes import misplaced_gradients, usual_mistakes
from pydnn.testing.oracle import Oracle
from pydnn.testing.places import Place, locate
from pydnn.testing.report import Row
from pydnn.testing.tolerance import magnitude


class Diagnosis:
    def __init__(self, oracle: Oracle, results: Mapping[str, Array], rows: Sequence[Row]) -> None:
        """`rows` are what the oracle made of `results`, the dst tensors or some gradients."""
        self._oracle, self._lengths = oracle, oracle.data.inputs.get("lengths")
        self._is_backward = "dst_layer" not in results
        self._true = oracle.gradients if self._is_backward else oracle.outputs
        failures = [row for row in rows if not row.ok and row.check == "reference"]
        self._got = {r.tensor: oracle.path.decode(r.tensor, results[r.tensor]) for r in failures}
        # A row's bound may be that of a mean, which is less than an element's.
        self._bounds = {
            row.tensor: max(row.bound, oracle.bound(magnitude(self._true[row.tensor], 0)))
            for row in failures
        }

    def places(self) -> dict[str, Place]:
        return locate(self._oracle.desc, self._excess(self._true), self._lengths)

    def mistake(self) -> str | None:
        """The first that gives every failed tensor as the kernel gave it."""
        if not self.places():
            return None
        if self._explains(self._true):
            return "the padding is not cleared: steps past a row's length should give 0"
        return next((text for text, results in self._trials() if self._explains(results)), None)

    def _trials(self) -> Iterator[tuple[str, Mapping[str, Array]]]:
        desc, data, diff_dst = self._oracle.desc, self._oracle.data, None
        if self._is_backward:
            yield from misplaced_gradients(desc, self._true)
            diff_dst = {name: diff.astype(np.float64) for name, diff in data.diff_dst.items()}
        inputs = self._oracle.path.load(data.inputs)
        for mistake in usual_mistakes(desc, self._lengths, self._is_backward):
            yield mistake.description, mistake.results(desc, data.attr, inputs, diff_dst)

    def _explains(self, results: Mapping[str, Array]) -> bool:
        """Kernels with the same mistake differ in what they leave in the padding."""
        excess = self._excess(results)
        if self._lengths is not None:
            is_valid = np.arange(self._oracle.desc.sizes.T)[:, None] < self._lengths
            for name in excess.keys() & {"dst_layer", "diff_src_layer", "diff_attention"}:
                excess[name] = excess[name][is_valid]
        return not any(errors.any() for errors in excess.values())

    def _excess(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The errors that are out of bounds. That of NaN is infinite."""
        with np.errstate(invalid="ignore"):
            errors = {name: np.abs(got - results[name]) for name, got in self._got.items()}
        return {
            name: np.where(error <= self._bounds[name], 0, np.nan_to_num(error, nan=np.inf))
            for name, error in errors.items()
        }
