"""Checks of results and gradients against float64, for the driver, the tests and users."""

from pydnn.testing.gradients import check_gradients
from pydnn.testing.report import Report
from pydnn.testing.rnn import check_rnn
from pydnn.testing.scan import check_scan

__all__ = ["Report", "check_gradients", "check_rnn", "check_scan"]
