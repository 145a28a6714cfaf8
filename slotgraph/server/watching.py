"""Following a folder: which model and deltas it holds now, and private copies of them to serve from.

Tables are mapped from their files, so copying a new model over one that is served would change its scores.
"""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.artifact import ARTIFACT, DELTA, Artifact, model_folder
from slotgraph.executor.system.folders import MANIFEST, content_of, format_of
from slotgraph.executor.system.locations import local_copy
from slotgraph.graph.errors import StorageError


class Stored(NamedTuple):
    """A model or a delta, as its manifest was when it was read."""

    folder: Path
    manifest: dict[str, Any]
    saved_at: float

    @classmethod
    def read(cls, folder: Path, is_delta: bool = False) -> "Stored":
        """The time is read first. An old manifest with its successor's time would seem saved anew."""
        saved_at = 0.0
        with contextlib.suppress(OSError):  # reading the manifest says what is wrong
            saved_at = (folder / MANIFEST).stat().st_mtime
        return cls(folder, (DELTA if is_delta else ARTIFACT).read_manifest(folder), saved_at)

    @property
    def key(self) -> str:
        return self.manifest["sha256"]

    @property
    def files(self) -> list[Path]:
        content = content_of(self.folder, self.manifest)
        return [content / name for name in self.manifest.get("checksums", ()) if Path(name).name == name]

    def state(self) -> list[Any]:
        """Changes as its files are written."""
        found = (path.stat() for path in self.files if path.is_file())
        return [self.key, *((each.st_size, each.st_mtime) for each in found)]


def _deltas(folder: Path, problems: list[str]) -> Iterator[Stored]:
    homes = dict.fromkeys([folder, model_folder(folder).parent])
    for place in (place for home in homes for place in (home, home / "deltas") if place.is_dir()):
        for path in place.iterdir():
            if not path.name.startswith(".") and format_of(path) == DELTA.name:
                try:
                    yield Stored.read(path, is_delta=True)
                except (StorageError, OSError) as error:
                    problems.append(str(error))


def stored_chain(folder: Path, applied: Sequence[Stored], problems: list[str]) -> list[Stored]:
    """The model, and the deltas that follow from it. Of two for the same base, the later is taken.

    Deltas that were `applied` still count once they are deleted, or while they are being copied again, until
    their model is saved anew.
    """
    chain = [Stored.read(model_folder(folder))]
    kept = applied[1:] if applied[0] == chain[0] else []
    deltas = sorted([*kept, *_deltas(folder, problems)], key=lambda delta: delta.saved_at)
    following = {delta.manifest.get("base"): delta for delta in deltas}
    while delta := following.pop(chain[-1].manifest.get("identity"), None):
        chain.append(delta)
    for delta in (delta for delta in following.values() if delta.saved_at > chain[-1].saved_at):
        problems.append(
            f"{delta.folder} waits for its base, the model {str(delta.manifest.get('base'))[:12]}"
        )
    return chain


class Copies:
    """A folder of copies that all the workers map, so that they share one in memory too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(exist_ok=True)
        with (self._folder.with_suffix(".lock")).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _copy(self, stored: Stored, copy: Path) -> None:
        for file in (file for file in stored.files if file.is_file()):  # opening names any that is not
            (place := content_of(copy, stored.manifest)).mkdir(parents=True, exist_ok=True)
            with local_copy(file) as local:
                shutil.copyfile(local, place / file.name)
        copy.mkdir(exist_ok=True)
        (copy / MANIFEST).write_text(json.dumps(stored.manifest))

    def open(self, stored: Stored, base: Artifact | None) -> Artifact:
        copy = self._folder / stored.key
        with self._locked():
            try:
                if not (copy / MANIFEST).exists():
                    self._copy(stored, copy)
                return base.updated(copy) if base else Artifact.open(copy)
            except (StorageError, OSError) as error:
                shutil.rmtree(copy, ignore_errors=True)
                raise StorageError(str(error).replace(str(copy), str(stored.folder))) from None

    def keep_only(self, chain: Sequence[Stored]) -> None:
        """A worker that still maps another keeps its pages until it lets go."""
        with self._locked():
            for copy in set(self._folder.iterdir()) - {self._folder / stored.key for stored in chain}:
                shutil.rmtree(copy, ignore_errors=True)
