"""Live PyTorch modules: the weights that they compute with.

All work is done on a copy, since a call may change a module: hooks set its weights anew, and some
parametrizations iterate.
"""

import contextlib
import copy
import functools
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pydnn.core.dtypes import Array
from pydnn.layers.importers.files import Stored, require
from pydnn.layers.importers.probe import generators_kept
from pydnn.layers.importers.torch_derived import weight_behind
from pydnn.layers.importers.torch_files import as_numpy, tensors_of


def module_tensors(root: Any) -> dict[str, Stored]:
    """The state dict, but with each recurrent weight as the module would compute it now."""
    tensors, modules = tensors_of(root.state_dict()), dict(root.named_modules())
    for key in list(tensors):
        if weight := weight_behind(key):
            path, _, name = weight.rpartition(".")
            if path in modules and not is_script(modules[path]):
                del tensors[key]
                tensors[weight] = functools.partial(_computed, modules[path], name)
    for path, module in modules.items():
        if is_quantized(module):
            part = f"{path}." if path else ""
            unpacked = module.get_weight() | module.get_bias()
            tensors |= tensors_of({part + name: tensor for name, tensor in unpacked.items()})
    return tensors


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    torch = require("torch")
    with torch.random.fork_rng(devices=[]), generators_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield


def copy_of(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A module with tensors and containers of its own.

    `deepcopy` refuses the weights that a hook has computed, and copies whatever a hook refers to.
    """
    torch, copies = require("torch"), {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, torch.nn.Parameter):
        twin = torch.nn.Parameter(value.detach().clone(), requires_grad=False)
    elif isinstance(value, torch.Tensor):
        twin = value.detach().clone()
    elif is_script(value):
        twin = copy.deepcopy(value)
    elif isinstance(value, torch.nn.Module):
        if "_orig_mod" in value._modules:  # compiling would take long, and change nothing
            return copy_of(value._orig_mod, copies)
        twin = copies[id(value)] = object.__new__(type(value))
        vars(twin).update({name: copy_of(item, copies) for name, item in vars(value).items()})
        twin._compiled_call_impl = None
    elif isinstance(value, types.MethodType) and id(value.__self__) in copies:
        twin = types.MethodType(value.__func__, copies[id(value.__self__)])
    elif isinstance(value, dict | list):
        twin = copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = copy_of(item, copies)
    elif isinstance(value, set | np.ndarray | np.random.Generator | torch.Generator):
        twin = copy.deepcopy(value)
    else:
        return value
    copies[id(value)] = twin
    return twin


def _computed(module: Any, name: str) -> Array:
    with undisturbed():
        twin = copy_of(module).eval()
        for hook in twin._forward_pre_hooks.values():
            if type(hook).__module__.startswith("torch.nn.utils") or hasattr(hook, "apply_mask"):
                hook(twin, ())
        return as_numpy(name, getattr(twin, name))


def is_quantized(module: Any) -> bool:
    return hasattr(module, "get_weight") and hasattr(module, "hidden_size")


def is_script(module: Any) -> bool:
    return isinstance(module, require("torch").jit.ScriptModule)
