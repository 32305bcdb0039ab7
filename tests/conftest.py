import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

from pydnn.codegen.runtime import scratch
from tests.support.breadth import examples

ROOT = Path(__file__).parent.parent

# ONNX Runtime reports usage unless told not to, before it is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    max_examples=examples(100),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def poisoned_scratch():
    """All programs share their scratch, so it may hold anything. In the tests it holds NaN."""
    take = scratch.take

    def poisoned(size):
        (block := take(size)).bytes[:size] = 0xFF
        return block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "take", poisoned)
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test's numbers must not depend on which tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def upstream():
    """oneDNN's own benchdnn input files, which this project may not hold."""
    folder = Path(os.environ.get("BENCHDNN_UPSTREAM", ROOT.parent / "shared" / "upstream"))
    if not folder.is_dir():
        pytest.skip("oneDNN's input files are absent: set BENCHDNN_UPSTREAM")
    return folder


@pytest.fixture(scope="session")
def denoisers():
    """The folder of GTCRN and DTLN, which this project may not hold and no package offers."""
    folder = Path(os.environ.get("PYDNN_DENOISERS", ROOT.parent / "shared" / "models"))
    if not folder.is_dir():
        pytest.skip("the published denoisers are absent: set PYDNN_DENOISERS")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if {"upstream", "denoisers"}.isdisjoint(getattr(item, "fixturenames", ())):
        _refuse_skip(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _refuse_skip(report, collector.config)
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that take a `seed`, and those of Hypothesis, are random."""
    for item in items:
        if "seed" in getattr(item, "fixturenames", ()) or is_hypothesis_test(item.obj):
            item.add_marker("random")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a missing framework is a failure")


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
