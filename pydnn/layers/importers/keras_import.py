"""`from_keras`: chooses a chain of recurrent layers, and turns their configs into ours."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.layers.cell import Cell
from pydnn.layers.importers import keras_sources
from pydnn.layers.importers.common import (
    cell_from_blocks,
    checked_prefix,
    choice_error,
    listed,
    shaped,
)
from pydnn.layers.importers.files import Format, reading
from pydnn.layers.importers.keras_sources import RECURRENT, Entry, Source, Spec
from pydnn.layers.layer import Layer
from pydnn.layers.rnn import Bidirectional, Rnn, model_of
from pydnn.rnn.kinds import CellKind

_KINDS = {"SimpleRNN": CellKind.vanilla_rnn, "GRU": CellKind.gru, "LSTM": CellKind.lstm}
_ACTIVATIONS = {
    "tanh": "tanh", "sigmoid": "logistic", "relu": "relu", "linear": "affine", "elu": "elu",
    "softsign": "softsign", "softplus": "softplus", "leaky_relu": ("leaky_relu", 0.2),
}  # fmt: skip
_HARD_SIGMOID_SLOPES = {2: 0.2, 3: 1 / 6}

# Layers that hand their input on unchanged at inference.
_IDLE = (
    "InputLayer", "Identity", "Dropout", "SpatialDropout1D", "GaussianDropout",
    "GaussianNoise", "AlphaDropout", "ActivityRegularization",
)  # fmt: skip
# What computes the mask that the user now passes. Keras 3 adds the operations by itself.
_MASK_OPERATIONS = ("Masking", "NotEqual", "Any")
# Options that are read below, or that concern only training, speed or bookkeeping.
_OPTIONS = frozenset((
    "activation", "batch_input_shape", "cell", "dropout", "dtype", "go_backwards",
    "implementation", "input_shape", "name", "recurrent_activation", "recurrent_dropout",
    "reset_after", "return_sequences", "return_state", "seed", "stateful", "time_major",
    "trainable", "unit_forget_bias", "units", "unroll", "use_bias", "use_cudnn",
    "zero_output_for_mask",
))  # fmt: skip
_TRAINING_OPTIONS = ("_initializer", "_regularizer", "_constraint")


def from_keras(
    source: Any, prefix: str = "", batch_first: bool | None = None, stateful: bool | None = None
) -> Layer:
    """The recurrent layers of a Keras 3 or tf.keras 2 layer, model, .keras file or .h5 file.

    `prefix` is the name of a layer or nested model, or the start of the names of a stack.
    `batch_first` and `stateful` are as Keras has them, unless given. A file needs only h5py.
    """
    prefix = checked_prefix(prefix)
    if isinstance(source, str | os.PathLike):
        with reading(source, Format.keras, Format.hdf5) as kind:
            return _model(keras_sources.from_file(source, kind), prefix, batch_first, stateful)
    if not hasattr(source, "get_weights"):
        raise InvalidArguments(
            f"source: expected a Keras layer, a model or a path, got {type(source).__name__}"
        )
    return _model(keras_sources.from_object(source), prefix, batch_first, stateful)


def _model(source: Source, prefix: str, batch_first: bool | None, stateful: bool | None) -> Layer:
    chain = _choose(source, prefix)
    configs = [_directions(entry)[0]["config"] for entry in chain]

    def shared(option: str) -> bool:
        if len(values := {bool(config.get(option)) for config in configs}) > 1:
            raise Unimplemented(f"{option}: the layers differ; import each by its name")
        return values.pop()

    time_major, masks = shared("time_major"), any(entry.gets_mask for entry in chain)
    unmasked = [entry for entry in chain if masks and not entry.gets_mask]
    if unmasked:
        names = listed(entry.name for entry in unmasked)
        warnings.warn(f"as in Keras, the mask does not reach {names}", stacklevel=3)
    return model_of(
        [layer for entry in chain for layer in _layers(source, entry, entry in unmasked)],
        batch_first=not time_major if batch_first is None else batch_first,
        stateful=shared("stateful") if stateful is None else stateful,
        needs_mask=masks,
    )


def _choose(source: Source, prefix: str) -> list[Entry]:
    entries = source.entries
    parts = [entry.name for entry in entries if entry.kind in RECURRENT]
    if not parts:
        raise InvalidArguments(
            f"source: expected a layer of class {', '.join(RECURRENT)}; "
            f"got {listed(entry.kind for entry in entries)}"
        )
    selected = [e for e in entries if f"{e.name}/".startswith(f"{prefix}/")]
    selected = selected or [e for e in entries if e.name.startswith(prefix)]
    chain = [entry for entry in selected if entry.kind in RECURRENT]
    if not chain:
        raise choice_error(prefix, parts, "no recurrent layer")
    if others := [
        e.name for e in selected if e.kind not in (*RECURRENT, *_IDLE, *_MASK_OPERATIONS)
    ]:
        raise choice_error(prefix, parts, f"other layers too ({listed(others)})")
    shares_state = any(side in chain for entry in chain for side in entry.side_inputs)
    if shares_state or [_producer(entry.source) for entry in chain[1:]] != chain[:-1]:
        raise choice_error(prefix, parts, "recurrent layers that do not form one stack")
    if not prefix:
        start = _producer(chain[0].source)
        start = _producer(start.source) if start and start.kind == "Masking" else start
        if start is None or start.names or _producer(source.output) is not chain[-1]:
            raise choice_error(prefix, parts, "wiring or code of its own around its layers")
    return chain


def _producer(entry: Entry | None) -> Entry | None:
    """The nearest layer at or before `entry` that computes something, or the model's input."""
    while entry and entry.names and entry.kind in _IDLE:
        entry = entry.source
    return entry


def _directions(entry: Entry) -> list[Spec]:
    if entry.kind != "Bidirectional":
        return [entry.spec]
    config = entry.spec["config"]
    forward = config["layer"]
    mirror = forward | {"config": forward["config"] | {"go_backwards": True}}
    return [forward, config.get("backward_layer") or mirror]


def _cell_specs(layer: Spec) -> dict[str, Spec]:
    """A one-way layer's cells, by their slots in a .keras file."""
    cell = layer["config"]["cell"] if layer["class_name"] == "RNN" else layer
    if cell["class_name"] != "StackedRNNCells":
        return {"cell": cell}
    cells = cell["config"]["cells"]
    return {f"cell/cells/{s}": c for s, c in zip(keras_sources.slots(cells), cells, strict=True)}


def _layers(source: Source, entry: Entry, ignore_mask: bool) -> list[Layer]:
    directions = _directions(entry)
    places = ["forward_layer/", "backward_layer/"] if len(directions) == 2 else [""]
    specs = {
        place + slot: spec
        for place, layer in zip(places, directions, strict=True)
        for slot, spec in _cell_specs(layer).items()
    }
    for spec in (entry.spec, *directions, *specs.values()):
        if keras_sources.is_users_class(spec):
            raise Unimplemented(
                f"{entry.name}: the class {spec['class_name']} is not Keras's own, "
                "and may compute something else"
            )
    for spec in (*directions, *specs.values()):
        _check_options(entry.name, spec["config"])
    arrays = iter(source.weights(entry, list(specs)))
    cells = [_cell(entry.name, spec, arrays, source.version) for spec in specs.values()]
    if unused := [array.shape for array in arrays]:
        raise InvalidArguments(f"{entry.name}: unused weights of shapes {unused}")

    config = directions[0]["config"]
    sequences, backwards = config["return_sequences"], config["go_backwards"]
    if len(directions) == 2:
        if backwards or len(cells) > 2:
            option = "go_backwards" if backwards else "StackedRNNCells"
            raise Unimplemented(f"{entry.name}: {option} is not supported inside Bidirectional")
        merge = entry.spec["config"]["merge_mode"]
        return [
            Bidirectional(
                cells[0],
                cells[1],
                merge,
                sequences,
                repeat_masked=not sequences,
                ignore_mask=ignore_mask,
            )
        ]
    zeros = config.get("zero_output_for_mask", False)
    if zeros and not sequences:
        raise Unimplemented(f"{entry.name}: zero_output_for_mask needs return_sequences")
    *below, top = cells
    options = {"go_backwards": backwards, "ignore_mask": ignore_mask}
    return [
        *(Rnn(cell, **options) for cell in below),
        Rnn(top, sequences, flip_output=backwards, repeat_masked=not zeros, **options),
    ]


def _check_options(name: str, config: dict[str, Any]) -> None:
    for option, value in config.items():
        if value and option not in _OPTIONS and not option.endswith(_TRAINING_OPTIONS):
            raise Unimplemented(f"{name}: the option {option}={value!r} is not supported")


def _cell(name: str, spec: Spec, arrays: Iterator[Array], version: int) -> Cell:
    config, kind = spec["config"], _KINDS.get(spec["class_name"].removesuffix("Cell"))
    if kind is None:
        raise Unimplemented(f"{name}: the class {spec['class_name']} is not supported")
    if config.get("reset_after"):
        kind = CellKind.lbr_gru

    def take(weight: str, *shape: int | str) -> Array:
        if (array := next(arrays, None)) is None:
            raise InvalidArguments(f"{name}: {weight} is missing; has the layer been built?")
        return shaped(f"{name}: {weight}", array, *shape)

    H, width = config["units"], kind.gates * config["units"]
    W, R = take("kernel", "C", width), take("recurrent_kernel", H, width)
    biases: Sequence[Array] = []
    if config["use_bias"]:
        biases = list(take("bias", 2, width)) if kind.is_lbr else [take("bias", width)]
    options = ["activation"] * kind.states
    if kind is not CellKind.vanilla_rnn:
        options.insert(0, "recurrent_activation")
    functions = [_activation(f"{name}: {option}", config[option], version) for option in options]
    return cell_from_blocks(kind, W.T, R.T, biases, activations=functions)


def _activation(name: str, function: Any, version: int) -> Any:
    if function == "hard_sigmoid":
        return "hard_sigmoid", _HARD_SIGMOID_SLOPES[version], 0.5
    if not isinstance(function, str) or function not in _ACTIVATIONS:
        known = ", ".join([*_ACTIVATIONS, "hard_sigmoid"])
        raise Unimplemented(f"{name}: expected one of {known}; got {function!r}")
    return _ACTIVATIONS[function]
