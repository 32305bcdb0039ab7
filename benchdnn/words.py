"""Below the state machine: the words of the command line and of batch files, with their places."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchdnn.options import UsageError, quoted, suggestion

MAX_FILE_BYTES = 16 << 20
INPUTS = Path(__file__).parent / "inputs"


class Word(NamedTuple):
    text: str
    file: str
    """Empty on the command line."""
    number: int
    """The line in a file; else the position among the arguments."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}" if self.file else f"argument {self.number}"


def split(text: str, file: str) -> Iterator[Word]:
    """A word that starts with # begins a comment; one that ends in \\ is joined to the next."""
    start, parts = 0, []
    for number, line in enumerate(text.split("\n"), 1):
        for part in line.split():
            if part.startswith("#"):
                break
            start = start or number
            parts.append(part.removesuffix("\\"))
            if not part.endswith("\\"):
                yield Word("".join(parts), file, start)
                start, parts = 0, []
    if last := "".join(parts):
        yield Word(last, file, start)


def find(name: str, folders: Iterable[Path]) -> Path:
    """A batch file: as given, or else in the first of `folders` that has it."""
    places = [Path(), *folders]
    try:
        paths = [path for place in places if (path := place / name).exists()]
        if paths:
            return next((path for path in paths if not path.is_dir()), paths[0])
        near = [path.name for place in places for path in (place / name).parent.glob("*")]
    except (OSError, ValueError):
        near = []
    raise UsageError(f"no such batch file{suggestion(Path(name).name, near)}")


def read(path: Path) -> list[Word]:
    if path.is_dir():
        raise UsageError("expected a batch file, got a folder")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {quoted(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError("expected UTF-8 text, got a binary file or another encoding")
    if len(text) > MAX_FILE_BYTES:
        raise UsageError(f"expected a batch file of at most {MAX_FILE_BYTES >> 20} MiB")
    return list(split(text, str(path)))
