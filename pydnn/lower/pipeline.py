"""All passes, in their order. PYDNN_VERBOSE=2 prints the graph after each."""

import functools
from collections.abc import Callable

from pydnn.codegen.machine import Geometry
from pydnn.core.attr import FpMath
from pydnn.core.dtypes import DataType
from pydnn.core.verbose import dump
from pydnn.graph.denormals import has_denormal_scalar
from pydnn.graph.graph import Graph
from pydnn.graph.listing import listing
from pydnn.graph.passes.affine import fold_scales
from pydnn.graph.passes.constants import fold_constants
from pydnn.graph.passes.cropping import crop_convolutions
from pydnn.graph.passes.divisions import multiply_by_exact_reciprocals
from pydnn.graph.passes.indexing import indices_as_views
from pydnn.graph.passes.merging import merge_products
from pydnn.graph.passes.mirrors import fold_mirrored_filters
from pydnn.graph.passes.pools import fit_convolutions_to_pools
from pydnn.graph.passes.slices import crop_products, join_pads, sink_slices
from pydnn.graph.passes.unrolling import inline_single_steps
from pydnn.graph.passes.winograd import winograd_convolutions
from pydnn.lower.nests.context import Context
from pydnn.lower.nests.passes.products import products_on_panels
from pydnn.lower.nests.passes.storage import narrow_exact_weights
from pydnn.lower.quantization import keep_codes, quantize_weights

Pass = Callable[[Graph], Graph]


def prepared(
    graph: Graph,
    geometry: Geometry,
    fpmath: FpMath = FpMath.strict,
    keeps_scans: bool = False,
    saves_bytes: bool = False,
) -> Graph:
    """If it `keeps_scans`, one of a single step packs its weights as a longer one does. If it
    `saves_bytes`, no weights grow."""
    is_quantized = fpmath is FpMath.int8
    quantize: Pass = functools.partial(quantize_weights, geometry=geometry, saves_bytes=saves_bytes)
    passes: list[Pass] = [
        *([] if keeps_scans else [inline_single_steps]),
        functools.partial(keep_codes, geometry=geometry, may_round=is_quantized),
        multiply_by_exact_reciprocals,
        fold_constants,
        indices_as_views,
        crop_convolutions,
        fold_mirrored_filters,
        join_pads,
        sink_slices,
        crop_products,
        functools.partial(fold_scales, fpmath=fpmath),
        merge_products,
        fit_convolutions_to_pools,
        *[quantize, fold_constants] * is_quantized,
        *([] if saves_bytes or fpmath.matrices is not DataType.f32 else [winograd_convolutions]),
        functools.partial(products_on_panels, geometry=geometry, fpmath=fpmath),
        fold_constants,
        narrow_exact_weights,
    ]
    dump("the graph", functools.partial(listing, graph))
    for rewrite in passes:
        graph = rewrite(graph)
        name = getattr(rewrite, "func", rewrite).__name__
        dump(f"after {name}", functools.partial(listing, graph))
    return graph


def prepared_for(graph: Graph, context: Context) -> Graph:
    """The graph after all passes. Folding can both make a denormal scalar and hide one."""
    isa = context.isa
    ready = prepared(graph, isa.geometry, context.fpmath, context.keeps_scans, context.saves_bytes)
    context.planning.keeps_denormals |= has_denormal_scalar([*graph.nodes, *ready.nodes])
    context.labels.update(ready.labels)
    return ready
