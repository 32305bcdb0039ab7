"""`InferenceSession.export`: its options are checked here, before anything is written."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import pydnn.graph as G
from pydnn.codegen.export import files
from pydnn.codegen.export.bundle import Argument, identifiers
from pydnn.codegen.export.javascript import wasm_linker
from pydnn.codegen.export.targets import PLATFORMS, Platform, platform_like
from pydnn.codegen.host import host_machine
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.sizes import substitute
from pydnn.core.values import unknown
from pydnn.frontends.onnx.model import Interface, Port
from pydnn.graph.work import multiply_adds
from pydnn.onnx.bundling import CallNames, Covering, call_graph
from pydnn.onnx.feedback import checked_axes, opened_along, pairs_of
from pydnn.onnx.fixing import FixedModel, by_name, fixed_value
from pydnn.onnx.opening import OpenModel
from pydnn.onnx.rehearsal import Rehearsal
from pydnn.onnx.samples import calls_in
from pydnn.onnx.staging import array_of
from pydnn.onnx.streams.bundled import Chunked

TARGETS = ("native", *PLATFORMS)


def export(
    opened: OpenModel,
    fpmath: FpMath,
    folder: object,
    *,
    name: object,
    target: object,
    feedback: object,
    initial: object,
    along: object,
    shapes: object,
    sizes: object,
    values: object,
    inputs: object,
) -> files.ExportReport:
    path, identifier, platform = _folder(folder), _name(name, opened.path), _platform(target)
    fed = [*feedback.values()] if isinstance(feedback, Mapping) else []
    axes = {} if along is None else checked_axes(along, opened.interface.inputs, fed)
    model = FixedModel(opened, shapes, sizes, values, fed, axes)
    call_names = _call_names(opened.interface, model, {} if feedback is None else feedback)
    ports = {port.name: port for port in model.ports if port.name in call_names.feedback.values()}
    first = functools.partial(_initial, opened, ports, by_name("initial", initial, ports))
    declared = [opened_along(x, axes) for x in opened.interface.inputs]
    declared += opened.interface.overridable
    calls = None if inputs is None else calls_in(inputs, declared)
    greatest = {size.symbol: size.values[-1] for size in model.sizes}
    with tqdm(
        desc="planning",
        total=2,
        bar_format="{desc} {elapsed}",
        leave=False,
        disable=not sys.stderr.isatty(),
    ) as progress:
        chunked = Chunked(model, call_names.feedback) if axes else None

        def graph(fixed: Mapping[str, int]) -> G.Graph:
            return chunked.graph if chunked else call_graph(model, call_names, fixed)

        if chunked:
            bundle = chunked.bundle(identifier, first, platform.machine, fpmath)
        else:
            bundle = Covering(model, call_names, platform.machine, fpmath).bundle(identifier, first)
        rehearsal = Rehearsal(bundle, graph, fpmath)
        cost = None if fpmath is FpMath.strict and calls is None else rehearsal.cost(calls)
        progress.set_description_str(f"compiling for {target}")
        work = multiply_adds(graph(greatest))
        return files.export(
            bundle, platform, path, rehearsal.for_check, work, call_names.feedback, cost
        )


def _folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InvalidArguments(f"folder: expected a path, got {folder!r}")
    path = Path(folder)
    if not next(
        each for each in (path.absolute(), *path.absolute().parents) if each.exists()
    ).is_dir():
        raise InvalidArguments(f"folder: {path} is a file, or lies in one")
    return path


def _name(name: object, path: Path | None) -> str:
    if name is None:
        stem = "model" if path is None else identifiers([path.stem])[0]
        return stem if stem[0].isalpha() else f"model_{stem}"
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise InvalidArguments(
            f"name: expected a letter and then letters, digits or underscores, got {name!r}"
        )
    return name


def _platform(target: object) -> Platform:
    if not isinstance(target, str) or target not in TARGETS:
        raise unknown("target", target, TARGETS)
    if target == "wasm":
        wasm_linker()  # Its absence should not show only after all the work.
    return PLATFORMS.get(target) or platform_like(host_machine())


def _call_names(interface: Interface, model: FixedModel, feedback: object) -> CallNames:
    def inferred() -> Interface:
        sizes = {size.symbol: size.values[-1] for size in model.sizes}
        graph, dtypes = model.reading(sizes)

        def known(port: Port, shape: G.Shape, dtype: Any) -> Port:
            return port._replace(shape=tuple(int(substitute(n, sizes)) for n in shape), dtype=dtype)

        inputs = (known(x, model.shapes[x.name], x.dtype) for x in model.ports)
        outputs = map(known, interface.outputs, (y.shape for y in graph.outputs), dtypes)
        return interface._replace(inputs=tuple(inputs), outputs=tuple(outputs))

    pairs = pairs_of(feedback, interface, inferred)
    for name in model.values.keys() & pairs.values():
        raise InvalidArguments(f"values: {name!r} is fed back; give its first value in `initial`")
    inputs = [port.name for port in model.ports if port.name not in pairs.values()]
    return CallNames(
        inputs, [port.name for port in interface.outputs if port.name not in pairs], pairs
    )


def _initial(
    opened: OpenModel, ports: Mapping[str, Port], given: Mapping[str, Any], state: Argument
) -> Array:
    """Along a free axis, a value of size 1 serves all rows."""
    name, constants = state.name, opened.model.body.constants
    if name not in given and name not in constants:
        return np.zeros(state.most, state.dtype)
    value = (
        fixed_value(ports[name], given[name], state.most)
        if name in given
        else array_of(constants, name)
    )
    axes = zip(value.shape, state.shape, state.most, strict=False)
    if value.ndim != len(state.most) or any(
        n != most and (n != 1 or size == most) for n, size, most in axes
    ):
        raise InvalidArguments(
            f"initial: {name}: expected the shape {list(state.most)}, got {list(value.shape)}"
        )
    return np.broadcast_to(value, state.most).astype(state.dtype)
