"""The benchdnn arguments that repeat an RNN problem."""

from pydnn.rnn.problem import RnnProblem

_PROPS = {"forward_inference": "FWD_I", "forward_training": "FWD_D", "backward": "BWD_DW"}


def benchdnn_arguments(problem: RnnProblem) -> str:
    desc = problem.desc
    T, MB, L, SLC, SIC, DHC, DIC = desc.sizes
    return (
        f"--rnn --prop={_PROPS[problem.prop]} --alg={desc.cell} --direction={desc.direction} "
        f"l{L}t{T}mb{MB}sic{SIC}slc{SLC}dhc{DHC}dic{DIC}"
    )
