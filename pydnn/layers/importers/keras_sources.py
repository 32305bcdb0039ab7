"""A Keras model, live or saved, as a flat list of layers with their configs and wiring.

Keras itself is never imported, and nothing in a file is deserialized into objects.
"""

import collections
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.layers.importers.files import Format, PathLike, datasets, open_hdf5

# A layer as Keras serializes it: "class_name", "config" and, in a functional model, its inputs.
Spec: TypeAlias = dict[str, Any]

RECURRENT = ("SimpleRNN", "GRU", "LSTM", "RNN", "Bidirectional")
# From this release on, a recurrent layer uses the mask but does not hand it to the next layer.
_DROPS_MASKS_SINCE = (3, 16)
_MODELS = ("Sequential", "Functional", "Model")
_OWN_MODULE = re.compile(r"(tf_|tensorflow\.python\.)?keras\b")


@dataclass(eq=False)
class Entry:
    """One layer. A model whose wiring is known is not an entry: its layers are."""

    spec: Spec
    names: tuple[str, ...]
    """Its own name, after those of the nested models around it."""
    slot: str
    """The group of its weights in a .keras file."""
    source: "Entry | None"
    """The layer whose output it reads. None if that is no whole output of a single call."""
    side_inputs: list["Entry | None"]
    """The layers that its initial state and its mask come from."""
    gets_mask: bool

    @property
    def kind(self) -> str:
        return self.spec["class_name"]

    @property
    def name(self) -> str:
        return "/".join(self.names)


class Source(NamedTuple):
    entries: list[Entry]
    output: Entry | None
    version: int
    """2 or 3."""
    weights: Callable[[Entry, Sequence[str]], list[Array]]
    """An entry's arrays in the order of `get_weights`, given the slots of its cells."""


def from_object(model: Any) -> Source:
    is_model = hasattr(model, "layers")

    def weights(entry: Entry, _: Sequence[str]) -> list[Array]:
        layer = model
        for name in entry.names if is_model else ():
            layer = next(child for child in layer.layers if child.name == name)
        return list(layer.get_weights())

    # The package names do not tell: tf.keras 2 has lived in "keras" too.
    is_keras_3 = any(base.__name__ == "Operation" for base in type(model).__mro__)
    spec = _spec_of(model)
    if not is_model:
        spec = {"class_name": "Sequential", "config": {"layers": [spec]}}
    return _source(spec, 3 if is_keras_3 else 2, _drops_masks(model), weights)


def from_file(path: PathLike, kind: Format) -> Source:
    with open_hdf5(path, kind) as file:
        arrays = datasets(file)
        if kind is Format.keras:
            with zipfile.ZipFile(path) as archive:
                config = archive.read("config.json")
                version = json.loads(archive.read("metadata.json"))["keras_version"]
        elif "model_config" not in file.attrs:
            raise InvalidArguments(
                f"{os.fspath(path)}: expected a whole Keras model, got weights alone, which do not "
                "record the activations; load them into the model, or use read_weights"
            )
        else:
            config, version = file.attrs["model_config"], _text(file.attrs["keras_version"])
            order = {
                layer: [_text(name) for name in group.attrs.get("weight_names", ())]
                for layer, group in file["model_weights"].items()
            }

    def by_slot(entry: Entry, cells: Sequence[str]) -> list[Array]:
        starts = [f"{entry.slot}/{cell}/vars/" for cell in cells]
        return [arrays[key] for start in starts for key in sorted(arrays) if key.startswith(start)]

    def by_name(entry: Entry, _: Sequence[str]) -> list[Array]:
        top, *inner = entry.names
        names = [name for name in order[top] if not inner or inner[-1] in name.split("/")]
        return [arrays[f"model_weights/{top}/{name}"] for name in names]

    major, minor = map(int, version.split(".")[:2])
    if major not in (2, 3):
        raise Unimplemented(f"{os.fspath(path)}: expected a file of Keras 2 or 3, got {version}")
    weights = by_slot if kind is Format.keras else by_name
    return _source(json.loads(config), major, (major, minor) >= _DROPS_MASKS_SINCE, weights)


def slots(specs: Sequence[Spec]) -> Iterator[str]:
    """What a .keras file calls the members of a list: gru, gru_1, simple_rnn."""
    seen: collections.Counter[str] = collections.Counter()
    for spec in specs:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", spec["class_name"]).lower()
        yield f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1


def is_users_class(spec: Spec) -> bool:
    """A subclass may bear the name of Keras's own. An .h5 file does not record the difference."""
    return bool(spec.get("registered_name")) and not _OWN_MODULE.match(spec.get("module") or "")


def _spec_of(layer: Any) -> Spec:
    kind = type(layer).__name__
    if kind in (*RECURRENT, *_MODELS):
        origin = {"module": type(layer).__module__, "registered_name": kind}
        return {"class_name": kind, "config": layer.get_config()} | origin
    config = {"name": layer.name, "mask_zero": getattr(layer, "mask_zero", False)}
    children = [_spec_of(child) for child in getattr(layer, "layers", ())]
    return {"class_name": kind, "config": config | ({"layers": children} if children else {})}


def _drops_masks(layer: Any) -> bool:
    if type(layer).__name__ in RECURRENT:
        return not layer.supports_masking
    return any(map(_drops_masks, getattr(layer, "layers", ())))


def _source(spec: Spec, version: int, drops_masks: bool, weights: Any) -> Source:
    entries: list[Entry] = []
    start = Entry({"class_name": "InputLayer", "config": {}}, (), "", None, [], False)
    output = _flatten(spec, start, entries)
    for index, entry in enumerate(entries):
        entry.gets_mask |= _inherits_mask(entry, entries[:index], drops_masks)
    return Source(entries, output, version, weights)


def _inherits_mask(entry: Entry, earlier: Sequence[Entry], drops_masks: bool) -> bool:
    """Where the wiring leaves a doubt, yes: that costs an argument, and no wrong result."""
    source = entry.source
    while source and not _makes_mask(source):
        if source.kind in RECURRENT:
            config = source.spec["config"].get("layer", source.spec)["config"]
            return source.gets_mask and config["return_sequences"] and not drops_masks
        source = source.source
    return any(map(_makes_mask, earlier))


def _flatten(model: Spec, at: Entry, entries: list[Entry]) -> Entry | None:
    """Add the layers of the model that stands `at` some place, and return the one that ends it."""
    config = model["config"]
    specs = config if isinstance(config, list) else config.get("layers", ())
    is_sequential = model["class_name"] == "Sequential"
    first = at.source if at.names else at
    last, outputs = first, dict[str, Entry | None]()

    def output_at(references: Sequence[Sequence[Any]]) -> Entry | None:
        return outputs.get(references[0][0]) if references and not references[0][2] else None

    for spec, slot in zip(specs, slots(specs), strict=True):
        name, calls = spec.get("name") or spec["config"]["name"], spec.get("inbound_nodes", ())
        inputs = list(_references(calls))
        if is_sequential:
            source = last
        elif spec["class_name"] == "InputLayer":
            source = first
        else:
            source = output_at(inputs) if len(calls) == 1 else None
        sides = [outputs.get(reference[0]) for reference in inputs[1:]]
        gets_mask = _is_given_mask(calls) or (at.gets_mask and source is first)
        place = f"{at.slot}/layers/{slot}".removeprefix("/")
        last = entry = Entry(spec, (*at.names, name), place, source, sides, gets_mask)
        if spec["class_name"] in _MODELS or "layers" in spec["config"]:
            last = _flatten(spec, entry, entries)
        else:
            entries.append(entry)
        outputs[name] = last
    if is_sequential:
        return last
    # A recurrent layer's outputs after the first are its states.
    results = [r for r in _references(config.get("output_layers")) if not r[2]]
    return output_at(results) if len(results) == 1 else None


def _references(value: Any) -> Iterator[Sequence[Any]]:
    """Each (layer, call, output) in a nest of arguments, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return
    if [type(item) for item in value[:3]] == [str, int, int]:
        yield value
    else:
        for item in value:
            yield from _references(item)


def _is_given_mask(calls: Any) -> bool:
    if isinstance(calls, dict):
        return calls.get("mask") is not None or _is_given_mask(list(calls.values()))
    return isinstance(calls, list | tuple) and any(map(_is_given_mask, calls))


def _makes_mask(entry: Entry) -> bool:
    return entry.kind == "Masking" or bool(entry.spec["config"].get("mask_zero"))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
