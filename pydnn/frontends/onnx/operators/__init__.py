"""The operators by family. Importing a module enters its operators in the table."""

from pydnn.frontends.onnx.operators import (  # noqa: F401
    control,
    dynamic,
    elementwise,
    indexing,
    norms,
    products,
    qlinear,
    quantized,
    recurrent,
    reductions,
    resize,
    sequences,
    shapes,
    signals,
    spatial,
)
