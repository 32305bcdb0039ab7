"""What the streams of one kind share, and the kind that feeds outputs back."""

import abc
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pydnn.codegen.runtime.threads import allowed_threads
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.recent import Recent
from pydnn.core.values import mapping, unknown
from pydnn.onnx import feeds
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.staging import array_of
from pydnn.onnx.streams.calls import NativeWiring, QuickCall
from pydnn.onnx.streams.states import State, StateLayout, Types, types_of

_MOST_CALLS = 64


class Advance(NamedTuple):
    outputs: list[Any]
    state: State
    wiring: NativeWiring | None = None
    """For a call that a steady stream could repeat."""
    rings: Collection[str] = ()


class StreamKind(abc.ABC):
    """It keeps no stream's state, and serves any number of threads."""

    def __init__(self, model: Runnable, feedback: Mapping[str, str]) -> None:
        self.model, self.feedback = model, feedback
        self.fed = tuple(name for name in model.ports if name in feedback.values())
        """The inputs that are fed back."""
        self.last: QuickCall | None = None
        self._calls = Recent[Hashable, dict[tuple[bytes, ...], QuickCall]](_MOST_CALLS)
        self._layouts = weakref.WeakValueDictionary[Types | None, StateLayout]()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    @abc.abstractmethod
    def outputs(self) -> Sequence[str]:
        """Those that are returned."""

    @abc.abstractmethod
    def advance(self, feed: Mapping[str, Any], state: State) -> Advance:
        """Any call, with all its checks. The old state stays valid."""

    def flush(self, state: State) -> list[Array]:
        raise InvalidArguments("flush: only a stream with `along` holds frames back; see reset()")

    def delay(self, state: State) -> dict[str, int]:
        return dict.fromkeys(self.outputs, 0)

    def is_steady(self, state: State) -> bool:
        """Whether a call is no more than one of the native program."""
        return True

    def placed(self, state: State) -> Collection[str]:
        """The states whose shapes may well stay the same."""
        return self.fed

    def changed(self, state: State, given: Mapping[str, Any], role: str) -> State:
        """With checked copies of the user's values."""
        for name in given.keys() - set(self.fed):
            raise unknown(role, name, self.fed)
        ports = [self.model.ports[name] for name in given]
        values = [feeds.as_value(port, given[port.name]) for port in ports]
        feeds.check(ports, values)
        return state | {name: x.copy() for name, x in zip(given, values, strict=True)}

    def default(self, name: str) -> Array:
        if (port := self.model.ports[name]) in self.model.interface.overridable:
            return np.array(array_of(self.model.opened.model.body.constants, name))
        sizes = [size for size in port.shape or () if isinstance(size, int)]
        if port.dtype is None or port.shape is None or len(sizes) < len(port.shape):
            raise InvalidArguments(
                f"initial: missing {name}, whose shape is not fixed: {feeds.described(port)}"
            )
        return np.zeros(sizes, port.dtype)

    def check_feed(self, feed: object) -> None:
        given = mapping("inputs", feed)
        for name in (name for name in self.fed if name in given):
            raise InvalidArguments(f"{name}: the stream feeds it back; set `state` to change it")

    def layout_of(self, state: State) -> StateLayout | None:
        """If a quick call has been learned for such a state."""
        return self._layouts.get(types_of(state, self.placed(state)))

    def recall(self, layout: StateLayout | None, feed: Any) -> QuickCall | None:
        try:
            calls = self._calls[_signature(layout, feed)].values()
        except (KeyError, AttributeError):
            return None
        return next((call for call in [*calls] if call.takes(feed)), None)

    def learn(self, feed: Mapping[str, Any], step: Advance, old: State) -> QuickCall | None:
        """Make the next call like this one quick, if it can be."""
        wiring, names = step.wiring, self.placed(step.state)
        types = types_of(step.state, names)
        if wiring is None or types is None or types_of(feed, feed) is None:
            return None
        is_alike = all(types_of(old, [own[0]]) in (None, (own,)) for own in types)
        if not is_alike or not feed.keys() >= set(wiring.deciding):
            return None
        layout = self._layouts.setdefault(types, StateLayout(types, step.rings))
        if (call := self.recall(layout, feed)) is None:
            call, key = QuickCall(wiring, feed, layout), _signature(layout, feed)
            calls = self._calls[key] = self._calls.get(key) or Recent(_MOST_CALLS)
            calls[tuple(feed[name].tobytes() for name in wiring.deciding)] = call
        self.last = call
        return call


def _signature(layout: StateLayout | None, feed: Mapping[str, Array]) -> tuple[object, ...]:
    return (
        layout,
        allowed_threads(),
        *[(name, type(x), x.shape, x.dtype) for name, x in feed.items()],
    )


class FedBack(StreamKind):
    def __init__(self, model: Runnable, feedback: Mapping[str, str]) -> None:
        super().__init__(model, feedback)
        self._names = [port.name for port in model.interface.outputs]
        self._targets = [*map(feedback.get, self._names)]

    @property
    def outputs(self) -> Sequence[str]:
        return [name for name in self._names if name not in self.feedback]

    def advance(self, feed: Mapping[str, Any], state: State) -> Advance:
        self.check_feed(feed)
        given = {**feed, **state}
        pairs = [*zip(self._targets, self.model.run(given), strict=True)]
        outputs, new = (
            [y for to, y in pairs if to is None],
            {to: y for to, y in pairs if to is not None},
        )
        if types_of(new, self.fed) != types_of(state, self.fed):
            return Advance(outputs, new)
        program, values = self.model.bound(given)
        names = [name for name in self.model.ports if name in given]
        if len(names) != len(values) or (native := program.native(values)) is None:
            return Advance(outputs, new)
        deciding = [names[index] for index in native.deciding]
        return Advance(outputs, new, NativeWiring(native, names, self._targets, deciding))
