"""`check_scan`: a cell's compiled passes against the function that its author wrote."""

from collections.abc import Mapping
from dataclasses import replace

from pydnn.core.errors import InvalidArguments
from pydnn.core.values import flag, integer
from pydnn.scan.desc import ScanDesc
from pydnn.scan.pd import scan_bwd_pd, scan_fwd_pd
from pydnn.testing.report import Report
from pydnn.testing.scan_oracle import ScanOracle


def check_scan(
    desc: ScanDesc,
    seed: int = 0,
    full: bool = False,
    *,
    values: Mapping[str, object] | None = None,
) -> Report:
    """Compare both passes with the step itself, looped in f64, and with its finite differences.

    Tensors that `values` does not give are drawn. `full` differences every element.
    """
    if not isinstance(desc, ScanDesc):
        raise InvalidArguments(f"desc: expected a ScanDesc, got {type(desc).__name__}")
    if not isinstance(values, Mapping | None):
        raise InvalidArguments(f"values: expected a dict of arrays, got {type(values).__name__}")
    seed, full = integer("seed", seed), flag("full", full)
    oracle = ScanOracle(desc, seed, values or {})
    inference = oracle.check_results(scan_fwd_pd(desc).create().execute(**oracle.arguments))
    rows = [replace(row, tensor=f"{row.tensor} (inference)") for row in inference]
    fwd_pd = scan_fwd_pd(desc, "forward_training")
    results = fwd_pd.create().execute(**oracle.arguments)
    gradients = scan_bwd_pd(fwd_pd).create().execute(**oracle.arguments, **results, **oracle.seeds)
    rows += oracle.check_results(results) + oracle.check_gradients(gradients)
    return Report(rows + oracle.check_differences(gradients, full))
