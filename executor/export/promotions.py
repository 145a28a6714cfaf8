"""The record of a folder that models are promoted to. Replacing that one file switches the live model."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from slotgraph.executor.system.locations import write_file
from slotgraph.graph.errors import StorageError
from slotgraph.graph.serialization import check_format

RECORD, FORMAT, VERSION = "promotions.json", "slotgraph-promotions", 1


@dataclass(frozen=True)
class Kept:
    """A model that is live, or that can be gone back to."""

    model: str  # its digest
    chain: list[str]  # a whole model and then its deltas, as paths inside the folder
    watermark: float | None = None  # of its counters and histories, in seconds


@dataclass(frozen=True)
class Promotions:
    """The models that a folder keeps, of which the last is live, and all that has happened to it."""

    kept: list[Kept] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Promotions | None":
        """Returns None if nothing was ever promoted to the folder."""
        try:
            document = json.loads((folder / RECORD).read_bytes())
            check_format(document, FORMAT, VERSION, str(folder / RECORD))
            found = cls([Kept(**each) for each in document["kept"]], list(document["history"]))
            for path in (path for each in found.kept for path in each.chain):
                if re.search(r"^/|://|(^|/)\.\.(/|$)", path):
                    raise ValueError(f"{path!r} points outside the folder")
            if not (found.kept and all(each.chain for each in found.kept)):
                raise ValueError("it names no model")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise StorageError(f"{folder / RECORD} is damaged: {error}") from None
        return found

    def write(self, folder: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        write_file(folder / RECORD, json.dumps(document, indent=1).encode())


def promoted_folder(path: Path) -> tuple[Path, Promotions] | None:
    """Returns the folder and its record, if `path` is DIR or DIR/model and models are promoted to DIR."""
    for folder in [path, path.parent] if path.name == "model" else [path]:
        if record := Promotions.read(folder):
            return folder, record
    return None


def live_paths(path: Path) -> list[Path] | None:
    """Returns the live model and its deltas, if models are promoted to this path."""
    found = promoted_folder(path)
    return [found[0] / each for each in found[1].kept[-1].chain] if found else None
