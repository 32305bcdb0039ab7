"""What this package needs of PyTorch's private names, any of which a release may drop.

If one is missing, no call counts as eager. The modules then run their parents' `forward`, and
`scan` the plain loop.
"""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Method = TypeVar("_Method")

NAMES = (
    "torch:_VF",
    "torch:Tensor._make_subclass",
    "torch._C:DisableTorchFunction",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_current_graph_task_id",
    "torch._C:_dynamo.eval_frame.set_eval_frame",
    "torch._C:_get_tracing_state",
    "torch._C:_has_storage",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_is_torch_function_mode_enabled",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_set_tracing_state",
    "torch._C:_will_engine_execute_node",
    "torch._compile:_disable_dynamo",
    "torch._jit_internal:_overload_method",
    "torch.autograd.forward_ad:_current_level",
    "torch.nn.modules.module:_global_backward_hooks",
    "torch.nn.modules.module:_global_backward_pre_hooks",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.utils._device:DeviceContext",
)


def _find(name: str, default: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default


MISSING = ", ".join(name.replace(":", ".") for name in NAMES if _find(name) is None)
if MISSING:
    warnings.warn(
        f"pydnn.torch runs PyTorch's own operators, since {torch.__version__} lacks {MISSING}",
        RuntimeWarning,
        stacklevel=2,
    )

# These are needed before a call can be told from others, so each has a substitute.
VF = _find("torch:_VF")
DeviceContext = _find("torch.utils._device:DeviceContext")
overload_method: Callable[[_Method], _Method] = _find(
    "torch._jit_internal:_overload_method", lambda method: method
)
set_frame_hook = _find("torch._C:_dynamo.eval_frame.set_eval_frame", lambda hook: None)
# Unlike the public one, it imports nothing yet.
uncompiled = _find("torch._compile:_disable_dynamo", torch.compiler.disable)


def scan_operator() -> Any:
    """PyTorch's own, if it takes a function, the states, the sequences and other operands."""
    found = _find("torch._higher_order_ops.scan:scan_op")
    return found if found and len(inspect.signature(found.__call__).parameters) == 4 else None
