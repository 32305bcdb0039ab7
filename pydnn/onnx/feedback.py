"""What makes a model a stream: which outputs go back to which inputs, and where time runs."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import integer, unknown
from pydnn.frontends.onnx.model import Interface, Port
from pydnn.onnx.feeds import described

_DIRECTIONS = {"in", "input", "out", "output", "new", "next", "old", "prev", "past", "present"}


def pairs_of(
    feedback: object, interface: Interface, inferred: Callable[[], Interface]
) -> dict[str, str]:
    """From outputs to inputs, checked. For "auto", `inferred` gives the ports with the shapes
    that are known."""
    if isinstance(feedback, str) and feedback == "auto":
        return _guessed(inferred())
    if not isinstance(feedback, Mapping):
        raise InvalidArguments(f'feedback: expected a dict or "auto", got {feedback!r:.60}')
    outputs = [port.name for port in interface.outputs]
    inputs = [port.name for port in (*interface.inputs, *interface.overridable)]
    for output, name in feedback.items():
        if output not in outputs:
            raise unknown("feedback: an output", output, outputs)
        if name not in inputs:
            raise unknown("feedback: an input", name, inputs)
    if len(set(feedback.values())) < len(feedback):
        raise InvalidArguments(f"feedback: two outputs go to one input in {dict(feedback)}")
    return dict(feedback)


def checked_axes(along: object, ports: Sequence[Port], fed: Collection[str]) -> dict[str, int]:
    """Counted from the front, and in the order of the ports."""
    known = {port.name: port for port in ports}
    if not isinstance(along, Mapping) or not along:
        raise InvalidArguments(f"along: expected a dict from inputs to axes, got {along!r:.60}")
    for name in along.keys() - known.keys():
        raise unknown("along", name, known)
    axes = {}
    for name, dtype, shape, _ in (port for port in ports if port.name in along):
        if name in fed or dtype is None:
            raise InvalidArguments(
                f"along: {name!r} is {'fed back' if name in fed else 'no tensor'}"
            )
        axis = integer(f"along: {name}", along[name], least=-len(shape or ()))
        if shape is not None and axis >= len(shape):
            raise InvalidArguments(f"along: {name}: there is no axis {axis} among {len(shape)}")
        axes[name] = axis + len(shape or ()) * (axis < 0)
    return axes


def opened_along(port: Port, axes: Mapping[str, int]) -> Port:
    """A chunk may have any length, whatever the file declares."""
    if not port.shape or (axis := axes.get(port.name)) is None:
        return port
    return port._replace(shape=(*port.shape[:axis], None, *port.shape[axis + 1 :]))


def _guessed(interface: Interface) -> dict[str, str]:
    """The first input and the first output are the signal. Like names pair first, then the rest
    in their order."""
    inputs, outputs, pairs = [*interface.inputs[1:]], interface.outputs[1:], dict[str, str]()
    for by_name in True, False:
        for output in (output for output in outputs if output.name not in pairs):
            fitting = (
                x
                for x in inputs
                if _fits(output, x) and (not by_name or _stem(x.name) == _stem(output.name))
            )
            if port := next(fitting, None):
                pairs[output.name] = port.name
                inputs.remove(port)
    if not pairs:
        raise InvalidArguments(
            'feedback: "auto" finds no output after the first that fits an input after the first. '
            f"The inputs are {_listed(interface.inputs)}, and the outputs "
            f"{_listed(interface.outputs)}"
        )
    return {output.name: pairs[output.name] for output in outputs if output.name in pairs}


def _fits(output: Port, input: Port) -> bool:
    """A size that is not known fits any."""
    if output.dtype is None or output.dtype != input.dtype:
        return False
    if output.shape is None or input.shape is None:
        return True
    known = (
        (a, b) for a, b in zip(output.shape, input.shape, strict=False) if type(a) is type(b) is int
    )
    return len(output.shape) == len(input.shape) and all(a == b for a, b in known)


def _stem(name: str) -> Sequence[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return [word for word in map(str.lower, words) if word not in _DIRECTIONS]


def _listed(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name!r} {described(port)}" for port in ports)
