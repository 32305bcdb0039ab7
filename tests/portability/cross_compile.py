"""Run every primitive, compile the kernels that it made for other processors, and print JSON.

This is a program of its own because some kernels are made only once in a process.
"""

import contextlib
import importlib
import io
import json
import struct
from pathlib import Path

import llvmlite.binding as llvm

import benchdnn
from benchdnn.cli import main as run_benchdnn
from benchdnn.peers.peak import multiply_add_peak
from pydnn.codegen.compile import compiler
from pydnn.codegen.gemm import in_place, raw_product
from pydnn.codegen.host import current_isa, host_machine
from pydnn.codegen.runtime.batches import _take_blocks
from pydnn.graph import solve
from pydnn.lower.model import planned
from pydnn.lower.nests.profiling import _add_elapsed
from tests.support.graphs import graph_of
from tests.support.targets import ISAS

TARGETS = ("neon", "sse2")
RNN_PROBLEMS = """
    --rnn --alg=vanilla_rnn,lstm,gru,lbr_gru,augru,lbr_augru --prop=BWD_DW t3mb5sic9
    --alg=gru --cfg=bf16,f16 --direction=sum t3mb5sic9
    --prop=FWD_I --cfg=u8u8u8u8,f32s8f32f32 t3mb5sic9
    --reset --alg=lbr_gru t9mb1sic40
    --alg=lstm --prop=BWD_DW --with-peephole=true --with-projection=true --with-lengths=true
    --clip=3 --activations=hard_sigmoid+softplus+elu --tag=ntc:ldgoi:ntc t3mb5sic9dhc7dic9
"""
_ELF_SYMBOL = struct.Struct("<IBBHQQ")


def outside_symbols(code):
    """The names that a 64-bit ELF object uses and does not define."""
    sections = llvm.ObjectFileRef.from_data(code).sections()
    data = {section.name(): section.data() for section in sections}
    names = [
        data[b".strtab"][name:].partition(b"\0")[0].decode()
        for name, _, _, section, _, _ in _ELF_SYMBOL.iter_unpack(data[b".symtab"])
        if name and not section
    ]
    return [name for name in names if name != "_GLOBAL_OFFSET_TABLE_"]  # the linker makes that


def run_every_primitive():
    inputs = Path(benchdnn.__file__).with_name("inputs")
    others = sorted({path.parent.name for path in inputs.glob("*/smoke")} - {"rnn"})
    for words in [RNN_PROBLEMS.split(), *([f"--{name}", "--batch=smoke"] for name in others)]:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = run_benchdnn(["--mode=R", *words])
        assert status == 0 and " skipped:0 " in output.getvalue(), output.getvalue()
    multiply_add_peak(threads=2)
    planned(lambda: graph_of(solve, (3, 3), (3, 2)), host_machine(), {})
    # Only PyTorch's modules and ONNX models reach these, and nothing specializes them.
    for family in (
        in_place._dot_products,
        in_place._strided_tiles,
        raw_product,
        _add_elapsed,
        _take_blocks,
    ):
        family(current_isa())


def kernels_made_by(action):
    """Each kernel, with the function that it specializes."""
    module = importlib.import_module("pydnn.codegen.compile.kernels")
    specialized, made = module._first_like, {}

    def record(like):
        kernel = specialized(like)
        made[kernel] = f"{kernel._emit.__module__}.{kernel._emit.__name__}"
        return kernel

    module._first_like = record
    action()
    return made


def report():
    for kernel, family in kernels_made_by(run_every_primitive).items():
        for target in TARGETS:
            isa = ISAS[target]
            code = compiler.object_code(kernel.for_isa(isa).trace()[0], isa.target)
            yield {"family": family, "target": target, "needs": outside_symbols(code)}


if __name__ == "__main__":
    print(json.dumps(list(report())))
