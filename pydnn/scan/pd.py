"""The scan's primitive descriptors: the choice of implementation, and the queries."""

import functools
import math
from collections.abc import Iterable
from typing import cast

from pydnn.core.attr import Attr, as_attr
from pydnn.core.errors import InvalidArguments, Unimplemented
from pydnn.core.lazy import Keyed
from pydnn.core.primitive import PrimitiveDesc, choose
from pydnn.core.prop import Prop
from pydnn.core.signature import Signature
from pydnn.core.sizes import symbol
from pydnn.core.values import flag, unknown
from pydnn.scan.cell import TracedCell
from pydnn.scan.desc import ScanDesc
from pydnn.scan.jit import JitScan
from pydnn.scan.problem import ScanImplementation, ScanProblem, pass_of
from pydnn.scan.ref import RefScan

_FORWARD = (Prop.forward_inference, Prop.forward_training)
_DRIVER_PROPS = dict(zip(Prop, ("FWD_I", "FWD_D", "BWD_DW"), strict=True))


class ScanPrimitiveDesc(PrimitiveDesc[ScanProblem]):
    """What `scan_fwd_pd` and `scan_bwd_pd` return."""

    _implementation: ScanImplementation

    def __init__(
        self,
        desc: ScanDesc,
        attr: Attr,
        implementation: ScanImplementation,
        ws_size: int,
        accumulates: bool = True,
    ) -> None:
        self._desc, self._attr, self._ws_size = desc, attr, ws_size
        self._pass = implementation.problem.pass_
        key = self._pass, implementation.variant
        signature = _signature(Keyed(key, implementation), accumulates)
        super().__init__(implementation, signature.at(desc.T, desc.MB, ws_size, *desc.sizes))

    @property
    def desc(self) -> ScanDesc:
        return self._desc

    @property
    def prop(self) -> Prop:
        return self._pass.prop

    @property
    def attr(self) -> Attr:
        return self._attr

    @property
    def T(self) -> int:
        """Steps."""
        return self._desc.T

    @property
    def MB(self) -> int:
        """Rows of the batch."""
        return self._desc.MB

    @property
    def wanted(self) -> tuple[str, ...]:
        """The tensors that get a gradient."""
        return self._pass.wanted

    @property
    def is_training(self) -> bool:
        return self.prop is not Prop.forward_inference

    @property
    def ws_size(self) -> int:
        """The workspace, in elements."""
        return self._ws_size

    @property
    def repro(self) -> str:
        cell = self._desc.cell
        groups = cell.step.states, cell.step.inputs
        sic, slc = (math.prod(each[0].shape[1:]) if each else 0 for each in groups)
        options = [f"--prop={_DRIVER_PROPS[self.prop]}", f"--cell={self._desc.name}"]
        options += ["--cfg=f64"] * (cell.dtype == "f64")
        options += ["--reverse=true"] * cell.reverse + ["--with-lengths=true"] * cell.with_lengths
        return f"--scan {' '.join(options)} t{self.T}mb{self.MB}sic{sic}slc{slc}"

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self._implementation.schedule()}"


@functools.lru_cache(256)
def _signature(keyed: Keyed[ScanImplementation], accumulates: bool) -> Signature:
    """For all sizes."""
    T, MB, workspace = map(symbol, names := ("T", "N", "workspace"))
    pass_ = keyed.value.problem.pass_
    slots = keyed.value.laid_out(pass_.slots(T, MB, workspace, accumulates))
    return Signature(slots, ("lengths", "workspace"), (*names, *pass_.cell.symbols))


def scan_fwd_pd(
    desc: ScanDesc,
    prop: str = "forward_inference",
    attr: Attr | None = None,
    impl: str | None = None,
    *,
    wanted: Iterable[str] | None = None,
) -> ScanPrimitiveDesc:
    """The forward pass of `desc`. `impl` is "jit" or "ref"; by default the first that accepts.

    `wanted` names the tensors that will get a gradient, by default all floats.
    """
    if not isinstance(desc, ScanDesc):
        raise InvalidArguments(f"desc: expected a ScanDesc, got {type(desc).__name__}")
    if prop not in _FORWARD:
        raise unknown("prop", prop, _FORWARD)
    attr, wanted = as_attr(attr), _checked_wanted(desc.cell, wanted)
    if prop == Prop.forward_inference:
        return ScanPrimitiveDesc(desc, attr, _choose(desc, Prop.forward_inference, (), impl), 0)
    implementation = _choose(desc, Prop.forward_training, wanted, impl)
    return ScanPrimitiveDesc(desc, attr, implementation, implementation.workspace_size())


def scan_bwd_pd(
    fwd_pd: ScanPrimitiveDesc, diff_weights_overwrite: bool = False, impl: str | None = None
) -> ScanPrimitiveDesc:
    """The backward pass for a forward_training `fwd_pd`, by default with its implementation."""
    got = fwd_pd.prop if isinstance(fwd_pd, ScanPrimitiveDesc) else type(fwd_pd).__name__
    if got is not Prop.forward_training:
        raise InvalidArguments(
            f"fwd_pd: expected the result of scan_fwd_pd with prop='forward_training', got {got}"
        )
    accumulates = not flag("diff_weights_overwrite", diff_weights_overwrite)
    return backward_pd(fwd_pd, fwd_pd.desc.cell.real_results, accumulates, impl)


def backward_pd(
    fwd_pd: ScanPrimitiveDesc, seeded: tuple[str, ...], accumulates: bool, impl: str | None = None
) -> ScanPrimitiveDesc:
    """One that takes the gradients of some results only, and does no work for the others."""
    desc, family = fwd_pd.desc, fwd_pd._implementation.family
    if (family, impl) == ("ref", "jit"):
        raise Unimplemented("jit: expected the workspace of a jit forward pass, got a ref one")
    impl = family if impl is None else impl
    implementation = _choose(desc, Prop.backward, fwd_pd.wanted, impl, seeded)
    return ScanPrimitiveDesc(desc, fwd_pd.attr, implementation, fwd_pd.ws_size, accumulates)


def _choose(
    desc: ScanDesc,
    prop: Prop,
    wanted: tuple[str, ...],
    impl: str | None,
    seeded: tuple[str, ...] = (),
) -> ScanImplementation:
    problem = ScanProblem(pass_of(desc.cell, prop, wanted, seeded), desc.T, desc.MB, desc.sizes)
    return cast(ScanImplementation, choose((JitScan, RefScan), problem, impl))


def _checked_wanted(cell: TracedCell, wanted: object) -> tuple[str, ...]:
    if wanted is None:
        return cell.differentiable
    if isinstance(wanted, str) or not isinstance(wanted, Iterable):
        raise InvalidArguments(f"wanted: expected a list of names, got {wanted!r}")
    names = [*wanted]
    for name in names:
        if name not in cell.differentiable:
            raise unknown("wanted", name, cell.differentiable)
    return tuple(name for name in cell.differentiable if name in names)
