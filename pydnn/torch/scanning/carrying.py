"""State that modules store, as in `self.v = ...`. It is carried beside the step's own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from pydnn.torch.scanning.loop import Request
from pydnn.torch.scanning.modules import Attribute
from pydnn.torch.scanning.tape import Step, checked_pair
from pydnn.torch.scanning.trees import leaves


class Carrying:
    """A step whose state is a pair: the user's, and what these attributes hold. It leaves them as
    they were."""

    def __init__(self, step: Step, attributes: Sequence[Attribute]) -> None:
        self.__wrapped__, self._attributes = step, attributes

    def __call__(self, state: Any, x: Any) -> tuple[Any, Any]:
        before = self.held()
        try:
            new, y = checked_pair(self.__wrapped__(self.stored(state), x))
            return (new, self.held()), y
        finally:
            self.stored((None, before))

    def held(self) -> list[Any]:
        return [each.holder.get(each.name) for each in self._attributes]

    def stored(self, state: Any) -> Any:
        """Put the attributes' part of a state in its places, and give the user's."""
        for each, value in zip(self._attributes, state[1], strict=True):
            each.holder[each.name] = value
        return state[0]


def carrying(request: Request, attributes: Iterable[Attribute]) -> Request:
    """Attributes that hold no tensors yet get them in a first step of their own."""
    ready = [each for each in attributes if _holds_tensors(each.holder.get(each.name))]
    if not ready or request.lengths is not None:
        return request
    step = Carrying(request.step, ready)
    return request._replace(step=step, state=(request.state, step.held()))


def _holds_tensors(tree: object) -> bool:
    found = leaves(tree).values()
    return bool(found) and all(isinstance(x, Tensor) for x in found)
