"""Which function each gate applies. The functions themselves belong to the implementations."""

from typing import NamedTuple

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import real, sequence, unknown

# ONNX's eleven functions, each with the defaults of the parameters that it takes.
PARAMETERS: dict[str, tuple[float, ...]] = {
    "logistic": (),
    "tanh": (),
    "relu": (0.0,),  # x if x > 0, else alpha·x
    "leaky_relu": (0.01,),  # the same
    "thresholded_relu": (1.0,),  # x if x > alpha, else 0
    "affine": (1.0, 0.0),  # alpha·x + beta
    "scaled_tanh": (1.0, 1.0),  # alpha·tanh(beta·x)
    "hard_sigmoid": (0.2, 0.5),  # alpha·x + beta, clamped to [0, 1]
    "elu": (1.0,),  # x if x > 0, else alpha·(exp(x) − 1)
    "softsign": (),
    "softplus": (),
}
_SPELLINGS = {name.replace("_", ""): name for name in PARAMETERS} | {"sigmoid": "logistic"}


class Activation(NamedTuple):
    """A function from `PARAMETERS`, or the test mode's "linear", which is alpha·x."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @classmethod
    def parse(cls, entry: object) -> "Activation":
        """From a name, ONNX's spelling included, or from (name, alpha, beta)."""
        word, *given = (
            (entry,) if isinstance(entry, str) else sequence("activations", entry) or [""]
        )
        name = _SPELLINGS.get(str(word).lower().replace("_", ""))
        if name is None:
            raise unknown("activations", word, PARAMETERS)
        defaults = PARAMETERS[name]
        values = [None if value is None else real("activations", value) for value in given]
        if len(values) > 2 or any(values[len(defaults) :]):
            raise InvalidArguments(
                f"activations: expected at most {len(defaults)} parameters for {name}, "
                f"got {tuple(given)}"
            )
        pairs = zip([*values, None, None], defaults, strict=False)
        return cls(name, *(default if value is None else value for value, default in pairs))

    @property
    def slope_follows_from_output(self) -> bool:
        return self.name in ("logistic", "tanh", "linear") or (
            self.name == "relu" and self.alpha >= 0
        )
