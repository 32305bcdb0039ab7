"""PyTorch's checkpoints: reading one safely, and the tensors in it by name."""

import collections
import functools
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array, DataType
from pydnn.core.errors import InvalidArguments
from pydnn.layers.importers.files import ZIP, PathLike, Stored, check_size, require

# Other values of a checkpoint are passed over, but a model without one of these would be wrong.
_WEIGHT = re.compile(
    r"(?<!_packed_)(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?(_g|_v|_orig|_mask)?$"
)
# A dict or list may have several names, as {"model": weights, "best": weights}. Where such parts
# nest, the names multiply without bound.
_MOST_NAMES = 8


def tensors_of(tree: Any, wanted: str = "") -> dict[str, Stored]:
    """The tensors in nested dicts and lists, under dotted names.

    A shared dict or list appears under its first few names, and under the `wanted` one.
    """
    found: dict[str, Stored] = {}
    visits: collections.Counter[int] = collections.Counter()
    seen = []  # keeps the ids from being used again

    def visit(value: Any, path: str, is_wanted: bool) -> None:
        if hasattr(value, "__array__"):
            found[path] = functools.partial(as_numpy, path, value)
        elif value is not None and _WEIGHT.search(path):
            got = type(value).__name__
            raise InvalidArguments(f"{path}: expected a tensor or an array, got {got}")
        elif isinstance(value, Mapping | list | tuple):
            if not is_wanted:
                visits[id(value)] += 1
                seen.append(value)
            if is_wanted or visits[id(value)] <= _MOST_NAMES:
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    name = f"{path}.{key}" if path else str(key)
                    visit(item, name, f"{wanted}.".startswith(f"{name}."))

    visit(tree, "", True)
    return found


def as_numpy(name: str, tensor: Any) -> Array:
    """A tensor's real values. It is a view where that is possible."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    try:
        tensor = tensor.detach()
        declared = tensor.numel() * tensor.element_size()
        check_size(name, declared, tensor.untyped_storage().nbytes())
        tensor = (tensor.dequantize() if tensor.is_quantized else tensor).cpu().resolve_neg()
        if str(tensor.dtype) == "torch.bfloat16":
            return tensor.view(require("torch").int16).numpy().view(DataType.bf16.numpy)
        return tensor.numpy()
    except InvalidArguments:
        raise
    except (TypeError, RuntimeError, ValueError) as error:
        raise InvalidArguments(f"{name}: NumPy cannot hold this tensor: {error}") from error


def read_torch(path: PathLike) -> Any:
    _verify_checksums(path)
    try:
        # Given a name, torch.load would choose its parser by the suffix.
        with open(path, "rb") as file:
            return require("torch").load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        if culprit and culprit[1] == "torch.ScriptObject":
            raise InvalidArguments(
                f"{os.fspath(path)}: holds the packed weights of a quantized module; "
                "load them into that module, and pass it"
            ) from error
        raise InvalidArguments(
            f"{os.fspath(path)}: expected only tensors, got "
            f"{f'a pickled {culprit[1]}' if culprit else 'a damaged or foreign pickle'}, "
            "which is never loaded; save model.state_dict() instead"
        ) from error


def _verify_checksums(path: PathLike) -> None:
    """PyTorch writes them, unless told not to, but loads a damaged tensor without a word."""
    with open(path, "rb") as file:
        if file.read(len(ZIP)) != ZIP:  # the format before PyTorch 1.6 has none
            return
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise InvalidArguments(
                    f"{os.fspath(path)}: damaged; {damaged} does not match its checksum"
                )
