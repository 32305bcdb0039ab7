"""Model files: which kind one is, and its arrays. Nothing in a file is ever run as code."""

import contextlib
import enum
import importlib
import io
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import Error, InvalidArguments

PathLike: TypeAlias = str | os.PathLike[str]


class Format(enum.StrEnum):
    safetensors = "a safetensors file"
    torch = "a PyTorch file"
    keras = "a .keras file"
    hdf5 = "an HDF5 file"
    onnx = "an ONNX file"
    npz = "a .npz file"


_SIGNATURES = {
    rb".{8}\{": Format.safetensors,
    rb"\x89HDF": Format.hdf5,
    rb"\x80[\x02-\x05]": Format.torch,
    rb"\x08": Format.onnx,
}
_ARCHIVES = {"data.pkl": Format.torch, "model.weights.h5": Format.keras, ".npy": Format.npz}


@contextlib.contextmanager
def reading(path: PathLike, *expected: Format) -> Iterator[Format]:
    """Tell the file's format by its content, and blame the file for what its parser raises."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArguments(f"path: expected a file name, got {type(path).__name__}")
    name, wanted = os.fspath(path), " or ".join(expected)
    if os.path.isdir(name):
        raise InvalidArguments(f"{name}: expected {wanted}, got a folder")
    with open(name, "rb") as file:
        head = file.read(48)
    kind: str = "a zip archive"
    try:
        if (kind := _kind(name, head)) not in expected:
            raise InvalidArguments(f"{name}: expected {wanted}, got {kind}")
        yield Format(kind)
    except (Error, ImportError):
        raise
    except Exception as error:  # each parser has its own errors, and lets others through
        raise InvalidArguments(
            f"{name}: starts as {kind}, but is damaged, cut short or of another kind "
            f"({type(error).__name__}: {error})"
        ) from error


def _kind(name: str, head: bytes) -> str:
    if head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(name) as archive:
            members = archive.namelist()
        kinds = (k for end, k in _ARCHIVES.items() if any(m.endswith(end) for m in members))
        return next(kinds, "a zip archive of something else")
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; run `git lfs pull`"
    return f"a file that starts with {head[:16]!r}" if head else "an empty file"


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"this model format needs {package}: pip install {package}") from error


def read_safetensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata."""
    file = require("safetensors").safe_open(path, framework="np")
    with file:
        names = file.keys()
        if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
            require("ml_dtypes")  # teaches NumPy the type
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def read_onnx(path: PathLike) -> Any:
    return require("onnx").load(os.fspath(path), format="protobuf")


def open_hdf5(path: PathLike, kind: Format) -> Any:
    """An HDF5 file, or the one inside a .keras file."""
    if kind is Format.hdf5:
        return require("h5py").File(path, "r")
    with zipfile.ZipFile(path) as archive:
        return require("h5py").File(io.BytesIO(archive.read("model.weights.h5")), "r")


def datasets(group: Any) -> dict[str, Array]:
    """The arrays under an HDF5 group. Links are not followed, and no other file is read."""
    found: dict[str, Array] = {}

    def visit(name: str, item: Any) -> None:
        if not hasattr(item, "dtype"):
            return
        if item.external or item.is_virtual:
            raise InvalidArguments(f"{name}: expected data in this file, got a link to another")
        array = np.asarray(item[()])
        if item.attrs.get("dtype") == "bfloat16":  # Keras stores it as opaque bytes
            array = array.view(DataType.bf16.numpy)
        found[name] = array.astype(array.dtype.newbyteorder("="), copy=False)

    group.visititems(visit)
    return found


def arrays_of(tree: Any, path: str = "") -> dict[str, Array]:
    """The tensors in nested dicts and lists, as a checkpoint has them, under dotted names."""
    if isinstance(tree, Mapping | list | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        parts = (arrays_of(value, f"{path}.{key}" if path else str(key)) for key, value in items)
        return {name: array for part in parts for name, array in part.items()}
    if not hasattr(tree, "detach"):
        return {path: np.asarray(tree)} if hasattr(tree, "__array__") else {}
    try:
        tensor = tree.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return {path: tensor.float().numpy().astype(DataType.bf16.numpy)}
        return {path: tensor.numpy()}
    except (TypeError, RuntimeError, ValueError) as error:
        raise InvalidArguments(f"{path}: NumPy cannot hold this tensor: {error}") from error


def read_torch(path: PathLike) -> Any:
    try:
        # Given a name, torch.load would choose its parser by the suffix.
        with open(path, "rb") as file:
            return require("torch").load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise InvalidArguments(
            f"{os.fspath(path)}: expected only tensors, got "
            f"{f'a pickled {culprit[1]}' if culprit else 'a damaged or foreign pickle'}, "
            "which is never loaded; save model.state_dict() instead"
        ) from error
