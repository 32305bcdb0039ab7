"""`InferenceSession`: ONNX Runtime's interface, on generated code."""

import copy
import functools
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydnn.core.attr import Attr
from pydnn.core.dtypes import Array
from pydnn.core.errors import InvalidArguments
from pydnn.core.values import integer, sequence
from pydnn.frontends.onnx.model import Port
from pydnn.frontends.onnx.source import Source
from pydnn.onnx import feeds
from pydnn.onnx.binding import IOBinding
from pydnn.onnx.engines import fastest_engines, parsed_for_engines
from pydnn.onnx.feedback import checked_axes, pairs_of
from pydnn.onnx.lacking import Partial
from pydnn.onnx.opening import OpenModel
from pydnn.onnx.options import PROVIDER, ModelMetadata, NodeArg, SessionOptions
from pydnn.onnx.profile import Profile
from pydnn.onnx.runnable import Runnable
from pydnn.onnx.staging import Tools
from pydnn.onnx.streams.kinds import FedBack, StreamKind
from pydnn.onnx.streams.many import run_streams
from pydnn.onnx.streams.stream import Stream
from pydnn.onnx.values import OrtValue

if TYPE_CHECKING:
    from pydnn.codegen.export.files import ExportReport

_UNWRITTEN_FILES = {
    "optimized_model_filepath": "pydnn writes no optimized model: it caches its plans by itself",
    "enable_profiling": "pydnn writes no profile: print `session.profile(feeds)`",
}


class InferenceSession(Partial):
    """A whole ONNX model, from a path, bytes or a ModelProto. `fpmath` is `Attr`'s.

    Code is generated at the first `run`. Any number of threads may call that at once.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        fpmath: str | None = None,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InvalidArguments(
                f"sess_options: expected SessionOptions, got {type(sess_options).__name__}"
            )
        threads = max(
            integer("intra_op_num_threads", self._options.intra_op_num_threads, least=-(2**31)), 0
        )
        self._fpmath = Attr(fpmath=fpmath).fpmath
        engines = fastest_engines(threads, self._fpmath)
        _warn_of_others(providers)
        _warn_of_unwritten_files(self._options)
        parse = functools.partial(parsed_for_engines, threads=threads, fpmath=self._fpmath)
        opened = OpenModel(path_or_bytes, parse)
        self._model_path = opened.path and str(opened.path)  # Wrappers read ONNX Runtime's.
        self._runnable = Runnable(opened, Tools(engines, opened.store), is_strict=True)
        self._kinds: dict[object, StreamKind] = {}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """Fresh arrays for these outputs, or for all."""
        if not output_names:
            return self._runnable.run(input_feed)
        places = self._runnable.places(output_names)
        return [*map(self._runnable.run(input_feed).__getitem__, places)]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values))]

    def io_binding(self) -> IOBinding:
        return IOBinding(self._runnable)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InvalidArguments(
                f"iobinding: expected an IOBinding, got {type(iobinding).__name__}"
            )
        iobinding._run(self._runnable)

    def stream(
        self,
        feedback: Mapping[str, str] | str | None = None,
        initial: Mapping[str, Any] | None = None,
        *,
        along: Mapping[str, int] | None = None,
    ) -> Stream:
        """A stream that feeds outputs back as inputs: `feedback` maps the former to the latter,
        or is "auto". An input of a fixed shape starts as zeros, unless `initial` has a value for
        it. `along` streams a model over whole sequences: it has the axis of time of each input
        that has one."""
        model = self._runnable
        pairs = pairs_of(
            {} if feedback is None else feedback, model.interface, model.opened.inferred
        )
        axes = {} if along is None else checked_axes(along, model.interface.inputs, pairs.values())
        if (kind := self._kinds.get(key := (frozenset(pairs.items()), *axes.items()))) is None:
            if axes:
                from pydnn.onnx.streams.along import Along  # It needs the graph's passes.
            kind = self._kinds.setdefault(
                key, Along(model, pairs, axes) if axes else FedBack(model, pairs)
            )
        return Stream(kind, {} if initial is None else initial)

    def run_streams(
        self,
        streams: Sequence[Stream],
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        out: Sequence[Array] | None = None,
    ) -> list[Array]:
        """`run` for each of these streams, on all threads. Every feed and every output has one more
        axis in front, with a row for each."""
        return run_streams(self._runnable, streams, output_names, input_feed, out)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | None = None,
        target: str = "native",
        feedback: Mapping[str, str] | str | None = None,
        initial: Mapping[str, Any] | None = None,
        along: Mapping[str, int] | None = None,
        shapes: Mapping[str, Sequence[int | str]] | None = None,
        sizes: Mapping[str, range] | None = None,
        values: Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    ) -> "ExportReport":
        """Write the model as an object file with a C header, or for "wasm" as a WebAssembly module.

        `feedback`, `initial` and `along` are those of `stream`. `shapes` gives what the file leaves
        open, where a name stands for one of the free `sizes`. `values` fixes inputs. Print the
        result: it tells what `fpmath` costs, on `inputs`, which are arrays by name or an .npz file.
        """
        from pydnn.onnx.exporting import export  # It needs the whole compiler.

        options = {"feedback": feedback, "initial": initial, "along": along, "inputs": inputs}
        fixed = {"shapes": shapes, "sizes": sizes, "values": values}
        opened, fpmath = self._runnable.opened, self._fpmath
        return export(opened, fpmath, folder, name=name, target=target, **options, **fixed)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """The fused steps that `run` takes for these inputs, with their times. Print it."""
        program, values = self._runnable.bound(input_feed)
        return Profile(program.profile(values))

    def get_inputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._runnable.interface.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(_node_arg, self._runnable.interface.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(_node_arg, self._runnable.interface.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._runnable.interface.metadata))

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        _warn_of_others(providers)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def __str__(self) -> str:
        body, model = self._runnable.opened.model
        counts = Counter(op.name for op in body.walk() if not op.function)
        lines = [f"InferenceSession of {model.metadata['graph_name']}"]
        for title, ports in (("input", model.inputs), ("output", model.outputs)):
            lines += [f"  {title} {port.name}: {feeds.described(port)}" for port in ports]
        operators = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return "\n".join([*lines, f"  operators: {operators}"])


def _warn_of_others(providers: object) -> None:
    entries = () if providers is None else sequence("providers", providers)
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    if others := [str(name) for name in names if name != PROVIDER]:
        warnings.warn(f"pydnn runs on the CPU, and has no {' or '.join(others)}", stacklevel=3)


def _warn_of_unwritten_files(options: object) -> None:
    for name, complaint in _UNWRITTEN_FILES.items():
        if getattr(options, name, None):
            warnings.warn(f"{name} is set, but {complaint}", stacklevel=3)


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
