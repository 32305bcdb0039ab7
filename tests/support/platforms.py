"""Marks for tests of what not every system has."""

import os

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals or file modes")
