"""NAME.h. Each word that comes from a user's name has a prefix, so none is a keyword or a macro."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydnn.codegen.export.bundle import Argument, Bundle, Flush, identifiers
from pydnn.codegen.export.text import expression, filled, literal
from pydnn.core.arithmetic import ceil_div
from pydnn.core.sizes import Size

_HELPERS = """
#define {0}_min(a, b) ((a) < (b) ? (a) : (b))
#define {0}_max(a, b) ((a) > (b) ? (a) : (b))
#define {0}_floordiv(a, b) ((b) ? (a) / (b) - ((a) % (b) != 0 && ((a) < 0) != ((b) < 0)) : 0)
"""


def c_type(dtype: np.dtype[Any]) -> str:
    """A truth value is a byte that holds 0 or 1."""
    return {"float32": "float", "float64": "double", "bool": "uint8_t"}.get(
        dtype.name, f"{dtype}_t"
    )


def named(prefix: str, tensors: Sequence[Argument]) -> list[tuple[str, Argument]]:
    words = identifiers(tensor.name for tensor in tensors)
    return [(f"{prefix}_{word}", tensor) for word, tensor in zip(words, tensors, strict=True)]


def header(bundle: Bundle, scratch_size: int) -> str:
    words = identifiers(size.name for size in bundle.sizes)
    sizes = {size.symbol: f"size_{word}" for size, word in zip(bundle.sizes, words, strict=True)}
    inputs, outputs = named("in", bundle.inputs), named("out", bundle.outputs)
    parameters = [f"int {word}" for word in sizes.values()]
    parameters += [f"const {c_type(x.dtype)} *{word}" for word, x in inputs]
    parameters += [f"{c_type(y.dtype)} *{word}" for word, y in outputs]
    members = [
        f"    {c_type(x.dtype)} {word}[{max(math.prod(x.most), 1)}];"
        f" /* {literal(x.name)} {list(x.most)} */"
        for word, x in named("state", bundle.states)
    ]
    macros = [*_size_macros(bundle, sizes)]
    for (word, x), capacity in zip((*inputs, *outputs), bundle.capacities, strict=True):
        macros += _tensor_macros(bundle, word, x, sizes)
        macros.append(f"#define {bundle.name}_{word}_CAPACITY {max(capacity, 1)}")
    return filled(
        "model.h",
        name=bundle.name,
        helpers=_HELPERS.format(bundle.name) if sizes else "",
        macros="\n".join(macros),
        members="\n".join(members) or "    char unused;",
        scratch_words=ceil_div(scratch_size, 8),
        parameters="".join(f",\n    {parameter}" for parameter in parameters),
        flush=_flush(bundle, bundle.flush) if bundle.flush else "",
    )


def _flush(bundle: Bundle, flush: Flush) -> str:
    macros, parameters = list[str](), list[str]()
    for (word, y), delay in zip(named("out", flush.outputs), flush.delays, strict=True):
        prefix = f"#define {bundle.name}_{word}"
        macros += f"{prefix}_DELAY {delay}", f"{prefix}_FLUSH_COUNT {y.count}"
        macros.append(f"{prefix}_FLUSH_SHAPE {{{', '.join(map(str, y.most))}}}")
        parameters.append(f",\n    {c_type(y.dtype)} *{word}")
    return filled(
        "flush.h", name=bundle.name, macros="\n".join(macros), parameters="".join(parameters)
    )


def _size_macros(bundle: Bundle, sizes: dict[str, str]) -> Iterator[str]:
    for name, symbol, values in bundle.sizes:
        yield f"\n/* The free size {literal(name)}, in steps of {values.step} */"
        yield f"#define {bundle.name}_{sizes[symbol]}_MIN {values[0]}"
        yield f"#define {bundle.name}_{sizes[symbol]}_MAX {values[-1]}"


def _tensor_macros(bundle: Bundle, word: str, x: Argument, sizes: dict[str, str]) -> Iterator[str]:
    """The shape and the count are functions of the free sizes, if those change them."""
    prefix = f"{bundle.name}_{word}"
    symbols = {symbol: f"({size})" for symbol, size in sizes.items()}
    head = f"({', '.join(sizes.values())})" if any(isinstance(n, Size) for n in x.shape) else ""
    shape = ", ".join(expression(size, symbols, f"{bundle.name}_") for size in x.shape)
    yield f"\n/* {literal(x.name)}: {x.dtype} */"
    yield f"#define {prefix}_RANK {len(x.shape)}"
    yield f"#define {prefix}_SHAPE{head} {{{shape}}}"
    yield f"#define {prefix}_COUNT{head} ({expression(x.count, symbols, f'{bundle.name}_')})"
