"""A model's programs, called with inputs by name. Sessions, streams and the backend share this."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydnn.core.errors import Error, InvalidArguments
from pydnn.core.values import sequence, unknown
from pydnn.frontends.onnx.model import Port
from pydnn.onnx import feeds
from pydnn.onnx.compiled import KnownCall, picker, unchecked
from pydnn.onnx.opening import OpenModel
from pydnn.onnx.staging import Staged, Tools

_MOST_OVERRIDES = 8
_NO_CALL = KnownCall(list)


class OutOfMemory(Error, MemoryError):
    """A model's values do not fit in memory."""


class Runnable:
    """If it `is_strict`, inputs must have the types and shapes that the file declares."""

    def __init__(self, opened: OpenModel, tools: Tools, is_strict: bool) -> None:
        self.opened, self.interface, self.tools = opened, opened.interface, tools
        model = opened.interface
        self.ports = {port.name: port for port in (*model.inputs, *model.overridable)}
        self._names = tuple(port.name for port in model.inputs)
        self._pick = picker(self._names)
        self._places = {port.name: index for index, port in enumerate(model.outputs)}
        self._programs = functools.lru_cache(_MOST_OVERRIDES)(
            functools.partial(_program, opened, tools, is_strict)
        )
        self._usual, self._last = self._programs(model.inputs), _NO_CALL

    def __deepcopy__(self, memo: object) -> Self:
        """Calls change only caches, so copies of a session share its weights and code."""
        return self

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        try:
            # Every frame comes through here, and most are like the last.
            try:
                values = self._pick(given) if len(given) == len(self._names) else None
            except (LookupError, TypeError):
                values = None
            if values is not None and (outputs := self._last.attempt(values)) is not None:
                return outputs
            return self._run_another(given, values)
        except MemoryError as error:
            raise OutOfMemory(f"the model's values do not fit in memory: {error}") from None

    def _run_another(self, given: Mapping[str, Any], values: Sequence[Any] | None) -> list[Any]:
        call = None
        with contextlib.suppress(KeyError, AttributeError):
            call = None if values is None else self._usual.recall(values)
        self._last = call or _NO_CALL
        if call is None or values is None:
            program, values = self.bound(given)
            return program(values)
        return call.run(values)

    def bound(self, given: Mapping[str, Any]) -> tuple[Staged, list[Any]]:
        """The program for these inputs, and its arguments."""
        if not isinstance(given, Mapping):
            raise InvalidArguments(
                f"inputs: expected a dict of {list(self._names)}, got {type(given).__name__}"
            )
        for name in given.keys() - self.ports.keys():
            raise unknown("inputs", name, self.ports)
        optional = (x.name for x in self.interface.inputs if x.type.startswith("optional"))
        given = dict.fromkeys(optional) | {**given}
        if missing := [name for name in self._names if name not in given]:
            raise InvalidArguments(f"inputs: missing {', '.join(missing)}")
        ports, program = self.interface.inputs, self._usual
        if len(given) > len(ports):
            ports = tuple(port for name, port in self.ports.items() if name in given)
            program = self._programs(ports)
        return program, [feeds.as_value(port, given[port.name]) for port in ports]

    def places(self, names: Sequence[str]) -> list[int]:
        """Of these outputs, among all."""
        try:
            if type(names) is list:
                return [*map(self._places.__getitem__, names)]
        except (KeyError, TypeError):
            pass
        for name in sequence("output_names", names):
            if not isinstance(name, str) or name not in self._places:
                raise unknown("output_names", name, self._places)
        return [self._places[name] for name in names]


def _program(opened: OpenModel, tools: Tools, is_strict: bool, ports: tuple[Port, ...]) -> Staged:
    check = functools.partial(feeds.check, ports) if is_strict else unchecked
    outputs = tuple(port.name for port in opened.interface.outputs)
    return Staged(opened.part(ports), outputs, tools, check)
