"""Model files: which kind one is, and its arrays. Nothing in a file is ever run as code."""

import contextlib
import enum
import importlib
import io
import os
import pickle
import re
import textwrap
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
    rb".{4}TFL3": "a TensorFlow Lite file; import the Keras model that it was made from",
    rb"\x08": Format.onnx,
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}
_ZIP = b"PK\x03\x04"
_ARCHIVES = {
    "/constants.pkl": "a TorchScript archive, which holds code; import torch.jit.load(path)",
    "data.pkl": Format.torch,
    "model.weights.h5": Format.keras,
    ".npy": Format.npz,
}
_LONGEST_DETAIL = 300
# Other values of a checkpoint are passed over, but a model without one of these would be wrong.
_WEIGHT = re.compile(r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?$")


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
    verdict = "but is damaged, cut short or of another kind"
    with blaming(f"{name}: starts as a zip archive, {verdict}"):
        kind = _kind(name, head)
    if kind not in expected:
        raise InvalidArguments(f"{name}: expected {wanted}, got {kind}")
    with blaming(f"{name}: starts as {kind}, {verdict}"):
        yield Format(kind)


@contextlib.contextmanager
def blaming(cause: str) -> Iterator[None]:
    """Report what another library raises about a user's model as this cause."""
    try:
        yield
    except (Error, ImportError):
        raise
    except Exception as error:  # each parser has its own errors, and lets others through
        detail = textwrap.shorten(str(error), _LONGEST_DETAIL)
        raise InvalidArguments(f"{cause} ({type(error).__name__}: {detail})") from error


def _kind(name: str, head: bytes) -> str:
    if head.startswith(_ZIP):
        with zipfile.ZipFile(name) as archive:
            members = archive.namelist()
        kinds = (k for end, k in _ARCHIVES.items() if any(m.endswith(end) for m in members))
        return next(kinds, "a zip archive of something else")
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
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
    onnx = require("onnx")
    model = onnx.load(os.fspath(path), format="protobuf", load_external_data=False)
    with blaming(f"{os.fspath(path)}: its weights are in another file, which cannot be read"):
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    return model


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
    if _WEIGHT.search(path) and tree is not None and not hasattr(tree, "__array__"):
        raise InvalidArguments(f"{path}: expected a tensor or an array, got {type(tree).__name__}")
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
    _verify_checksums(path)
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


def _verify_checksums(path: PathLike) -> None:
    """PyTorch writes them, unless told not to, but loads a damaged tensor without a word."""
    with open(path, "rb") as file:
        if file.read(len(_ZIP)) != _ZIP:  # the format before PyTorch 1.6 has none
            return
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise InvalidArguments(
                    f"{os.fspath(path)}: damaged; {damaged} does not match its checksum"
                )
