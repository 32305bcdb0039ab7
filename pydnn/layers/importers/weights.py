"""`read_weights`: the arrays that the importers leave behind."""

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.layers.importers.files import (
    Format,
    PathLike,
    arrays_of,
    datasets,
    open_hdf5,
    read_onnx,
    read_safetensors,
    read_torch,
    reading,
)
from pydnn.layers.importers.onnx_graph import Graph


def read_weights(path: PathLike) -> dict[str, Array]:
    """Every array in a safetensors, PyTorch, Keras, HDF5, ONNX or .npz file, by name."""
    with reading(path, *Format) as kind:
        if kind is Format.safetensors:
            return read_safetensors(path)[0]
        if kind is Format.torch:
            return arrays_of(read_torch(path))
        if kind is Format.onnx:
            return Graph.of(read_onnx(path)).all_constants()
        if kind is Format.npz:
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        with open_hdf5(path, kind) as file:
            return datasets(file)
