"""One module or package for each driver: NAME.py serves `--NAME`. See `benchdnn.driver`.

A name that starts with an underscore is shared code, not a driver.
"""

import functools
import importlib
import pkgutil
from typing import Any

from benchdnn.driver import Problem


@functools.cache
def names() -> tuple[str, ...]:
    modules = [module.name for module in pkgutil.iter_modules(__path__)]
    return tuple(name.replace("_", "-") for name in modules if not name.startswith("_"))


def load(name: str) -> type[Problem[Any]]:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").DRIVER
