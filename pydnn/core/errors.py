"""The errors that pydnn raises on purpose."""


class Error(Exception):
    """The base of pydnn's own errors."""


class InvalidArguments(Error, ValueError):
    """The request is wrong. The message names the argument, what was expected and what came."""


class Unimplemented(Error, NotImplementedError):
    """The request is valid, but no implementation accepts it."""
