"""The scan on generated code."""

from pydnn.core.errors import Unimplemented
from pydnn.scan.problem import ScanImplementation, ScanProblem


class JitScan(ScanImplementation):
    family = "jit"

    def __new__(cls, problem: ScanProblem) -> "JitScan":
        raise Unimplemented("no code is generated for scans yet")
