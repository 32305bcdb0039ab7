"""The options that the feed-forward drivers share.

They read all that upstream's do. What pydnn lacks is skipped with its cause, when a case is made.
"""

import re
import string
from collections.abc import Callable, Sequence

from benchdnn.driver import INVALID, UNSUPPORTED, Skip
from benchdnn.options import Option, UsageError, integer, one_of, quoted, switch

ELTWISE = (
    "relu",
    "abs",
    "clip",
    "clip_v2",
    "elu",
    "exp",
    "gelu_erf",
    "gelu_tanh",
    "hardsigmoid",
    "hardswish",
    "linear",
    "log",
    "logistic",
    "mish",
    "pow",
    "round",
    "soft_relu",
    "sqrt",
    "square",
    "swish",
    "tanh",
)
BINARY = ("add", "sub", "mul", "div", "max", "min", "eq", "ne", "ge", "gt", "le", "lt", "select")
_DIRECTIONS = ("FWD_I", "FWD_D", "FWD_B", "BWD_D", "BWD_W", "BWD_WB", "BWD_DW")
_TYPES = (
    "f32",
    "f16",
    "s8",
    "u8",
    "s32",
    "bf16",
    "f64",
    "s4",
    "u4",
    "f8_e4m3",
    "f8_e5m2",
    "f4_e2m1",
    "undef",
)
_TAGS = {
    **dict.fromkeys(["abx", "x", "nc", "ncw", "nchw", "ncdhw", "oi", "oiw", "oihw"], "abx"),
    **dict.fromkeys(["axb", "nwc", "nhwc", "ndhwc", "owi", "ohwi"], "axb"),
    **dict.fromkeys(["any", "undef"], "any"),
}
_SAME_POST_OPS = {
    "relu": r"(eltwise_)?relu(:0(\.0*)?){0,2}",
    "sum": r"sum(:1(\.0*)?)?|(binary_)?add:f(16|32):per_tensor(:\w+)?",
}


def direction(default: str) -> Option:
    help = "FWD_I; FWD_D is the same, and FWD_B adds a bias; backward is skipped"
    return Option("dir", default, one_of(*_DIRECTIONS), help)


def types(name: str, tensors: Sequence[str] | None, default: str = "f32") -> Option:
    """One type for all `tensors`, or one for each. None stands for any number of sources."""
    each = f"; or one each for {':'.join(tensors or ['src_0', 'src_1', '...'])}"
    help = f"f32 or f16{'' if tensors and len(tensors) == 1 else each}"
    return Option(name, default, _listed(one_of(*_TYPES), tensors), help, ":".join)


def tags(name: str, default: str, tensors: Sequence[str] | None = ("tensor",)) -> Option:
    help = "abx is channel-first, axb channel-last; any; or the axes from the outermost, as acdb"
    return Option(name, default, _listed(_tag, tensors), help, ":".join)


def _listed(
    parse: Callable[[str], str], tensors: Sequence[str] | None
) -> Callable[[str], tuple[str, ...]]:
    def parse_all(text: str) -> tuple[str, ...]:
        values = tuple(map(parse, text.split(":")))
        if tensors and len(values) not in (1, len(tensors)):
            choices = "one value" + (f" or {':'.join(tensors)}" if len(tensors) > 1 else "")
            raise UsageError(f"expected {choices}; got {quoted(text)}")
        return values[:1] if len(set(values)) == 1 else values

    return parse_all


def _tag(text: str) -> str:
    is_order = "".join(sorted(text.lower())) == string.ascii_lowercase[: len(text) or 1]
    if re.fullmatch(r"[A-Za-z]+([0-9]+[a-z])+", text):  # blocked, where the case has a meaning
        return text
    return text.lower() if is_order else _TAGS[one_of(*_TAGS)(text)]


def axis_order(tag: str, rank: int) -> str:
    """A tag for `MemoryDesc`. Left to choose, pydnn puts the channels last."""
    letters = string.ascii_lowercase[:rank]
    if tag in _TAGS:
        return letters if tag == "abx" else letters[0] + letters[2:] + letters[1:2]
    if not tag.isalpha():
        raise Skip(UNSUPPORTED, f"blocked layouts such as {tag} are not implemented")
    if len(tag) != rank:
        raise Skip(INVALID, f"the tag {tag} does not have {rank} axes")
    return tag


def _post_ops(text: str) -> tuple[str, ...]:
    def parse(entry: str) -> str:
        for name, spellings in _SAME_POST_OPS.items():
            if re.fullmatch(spellings, entry):
                return name
        name = entry.partition(":")[0].removeprefix("eltwise_").removeprefix("binary_")
        one_of("sum", *ELTWISE, *BINARY, "prelu", "dw")(name)
        return _plain(entry)

    return tuple(map(parse, text.lower().split("+")))


def _plain(text: str) -> str:
    if not re.fullmatch(r"[\w:.*+-]+", text, re.ASCII):
        raise UsageError(f"expected names and numbers between colons, got {quoted(text)}")
    return text.lower()


POST_OPS = Option("attr-post-ops", "", _post_ops, "what is fused: relu, sum or sum+relu", "+".join)
SCALES = Option("attr-scales", "", _plain, "wei:per_oc multiplies each output channel")
AXIS = Option("axis", "1", integer, "counted from 0; the channels are 1")
IN_PLACE = switch("inplace", False, "dst is the first source's memory")
