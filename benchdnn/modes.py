"""What each mode does with one task. Nothing here prints: a `Result` may cross processes."""

import itertools
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

import pydnn
from benchdnn import machine, timing
from benchdnn.driver import Case, Skip, Verdict
from benchdnn.perf import Measurement
from benchdnn.settings import BenchTask

NO_MEMORY = "Not enough RAM"
FAILURES = ("FAILED", "UNIMPLEMENTED", "INVALID_ARGUMENTS")

Racer = Callable[[BenchTask, str | None], tuple[Sequence[float], list[str]]]
"""Races a task with an `impl`. It returns pydnn's times and a line for each disagreement."""


@dataclass
class Result:
    status: str = "PASSED"
    reason: str = ""
    """Of a skip."""
    lines: list[str] = field(default_factory=list)
    """What failed, or why it was skipped."""
    notes: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    impl_name: str = ""
    seconds: float = 0.0
    measurement: Measurement | None = None


def run(task: BenchTask, jobs: int = 1, race: Racer | None = None) -> Result:
    """Whatever goes wrong becomes a status, so that one problem does not end the run."""
    result, start = Result(), time.perf_counter()
    try:
        _run(task, result, machine.memory_limit() / jobs, race)
    except Skip as skip:
        result.status, result.reason = "SKIPPED", skip.reason
        result.lines = skip.cause.splitlines()
    except MemoryError as error:
        result.status, result.reason, result.lines = "SKIPPED", NO_MEMORY, [str(error)]
    except pydnn.Unimplemented as error:
        result.status, result.lines = "UNIMPLEMENTED", [str(error)]
    except pydnn.InvalidArguments as error:
        result.status, result.lines = "INVALID_ARGUMENTS", [str(error)]
    except Exception as error:
        result.status, result.lines = "FAILED", f"{type(error).__name__}: {error}".splitlines()
        result.details = traceback.format_exc().splitlines()
    result.seconds = time.perf_counter() - start
    return result


def _run(task: BenchTask, result: Result, memory: float, race: Racer | None) -> None:
    settings, problem = task.settings, task.problem
    if task.index < settings.start:
        raise Skip("Skip-start option hit")
    if settings.mode == "L":
        result.status = "LISTED"
        return
    needed = problem.check_memory() if settings.is_checked else problem.memory()
    if needed > memory:
        sizes = machine.in_units(needed), machine.in_units(memory)
        raise Skip(NO_MEMORY, "it would need about {}; the limit is {}".format(*sizes))

    start = time.perf_counter()
    impl, case = _choose(task)
    chosen = time.perf_counter()
    case.create()
    creation = chosen - start, time.perf_counter() - chosen
    result.impl_name = case.impl_name
    result.notes = [] if settings.mode == "I" else case.notes()

    if settings.mode == "I":
        result.status = "INITIALIZED"
    elif settings.mode == "R":
        case.run()
        result.status = "EXECUTED"
    elif settings.mode == "B":
        _judge(result, _repeats_bitwise(case))
    elif settings.is_checked:
        _judge(result, case.check(full=settings.mode == "G"))
    if not settings.is_timed or result.status == "FAILED":
        return

    arguments = case.arguments()
    call = case.bind(arguments)
    outputs = call()
    if race and settings.peers:
        ops = problem.race_ops()
        times, failures = race(task, impl)
        _judge(result, Verdict(failures, details=result.details))
    else:
        ops, is_warm = problem.ops(), settings.cold_cache == "none"
        cold = timing.cold_calls(case, arguments, settings.cold_cache)
        calls = itertools.repeat(call) if is_warm else cold
        times = timing.measure(calls, settings.seconds, settings.fix_times_per_prb)
    read = sum(timing.byte_size(t) for name, t in arguments.items() if name not in outputs)
    written = sum(map(timing.byte_size, outputs.values()))
    statistics = min(times), sum(times) / len(times), max(times)
    result.measurement = Measurement(*statistics, *creation, read, written, ops)


def _choose(task: BenchTask) -> tuple[str | None, Case]:
    """The first implementation that --impl and --skip-impl let through."""
    wanted, unwanted = task.settings.impl or ("",), task.settings.skip_impl or ()
    passed_over: dict[str, None] = {}
    for impl in (None, *task.problem.families):
        try:
            case = task.problem.case(impl)
        except (pydnn.Unimplemented, pydnn.InvalidArguments):
            if impl is None:
                raise
            continue
        name = case.impl_name.lower()
        if any(part in name for part in wanted) and not any(part in name for part in unwanted):
            return impl, case
        passed_over[name] = None
    raise Skip("Skip-impl option hit", f"the implementations are {', '.join(passed_over)}")


def _repeats_bitwise(case: Case) -> Verdict:
    # A workspace has gaps, which hold whatever the memory held.
    first = {name: np.array(array) for name, array in case.run().items() if name != "workspace"}
    second, verdict = case.run(), Verdict()
    for name, before in first.items():
        after, bits = np.asarray(second[name]), f"u{before.itemsize}"
        if len(places := np.argwhere(before.view(bits) != after.view(bits))):
            at = tuple(places[0].tolist())
            verdict.failures.append(
                f"{name}{list(at)}: {before[at]} in the first run, {after[at]} in the second; "
                f"{len(places)} of {before.size} differ"
            )
    return verdict


def _judge(result: Result, verdict: Verdict) -> None:
    result.details = verdict.details
    if verdict.failures:
        result.status, result.lines = "FAILED", verdict.failures
    elif verdict.doubt:
        result.status, result.lines = "MISTRUSTED", [verdict.doubt]
