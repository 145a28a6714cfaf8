"""Finds the model and the deltas that a folder holds now."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.reading import ARTIFACT, DELTA, model_folder
from slotgraph.executor.system.folders import MANIFEST, content_of, format_of
from slotgraph.graph.errors import StorageError


class SeenManifest(NamedTuple):
    """A model or a delta, as its manifest was when it was read."""

    folder: Path
    manifest: dict[str, Any]
    saved_at: float

    @classmethod
    def read(cls, folder: Path, is_delta: bool = False) -> "SeenManifest":
        saved_at = 0.0
        with contextlib.suppress(OSError):  # reading the manifest says what is wrong
            saved_at = (folder / MANIFEST).stat().st_mtime
        return cls(folder, (DELTA if is_delta else ARTIFACT).read_manifest(folder), saved_at)

    @property
    def key(self) -> str:
        return self.manifest["sha256"]

    def state(self) -> list[Any]:
        """Returns a value that changes as its files are written."""
        content = content_of(self.folder, self.manifest)
        files = (content / name for name in self.manifest.get("checksums", ()) if Path(name).name == name)
        found = (path.stat() for path in files if path.is_file())
        return [self.key, *((each.st_size, each.st_mtime) for each in found)]


def _deltas(folder: Path, problems: list[str]) -> Iterator[SeenManifest]:
    homes = dict.fromkeys([folder, model_folder(folder).parent])
    for place in (place for home in homes for place in (home, home / "deltas") if place.is_dir()):
        for path in place.iterdir():
            if not path.name.startswith(".") and format_of(path) == DELTA.name:
                try:
                    yield SeenManifest.read(path, is_delta=True)
                except (StorageError, OSError) as error:
                    problems.append(str(error))


def _still_needed(applied: Sequence[SeenManifest], found: Sequence[SeenManifest]) -> list[SeenManifest]:
    """Returns the applied deltas, up to the last that is being rewritten or that a found one builds on."""
    bases = {delta.manifest.get("base") for delta in found}
    readable = {delta.folder for delta in found}
    needed = list(applied)
    while needed:
        last = needed[-1]
        is_being_written = last.folder not in readable and (last.folder / MANIFEST).exists()
        if is_being_written or last.manifest.get("identity") in bases:
            break
        needed.pop()
    return needed


def stored_chain(folder: Path, applied: Sequence[SeenManifest], problems: list[str]) -> list[SeenManifest]:
    """Returns the folder's model, and the deltas that follow from it. Of two for one base, the later wins.

    The deltas that are already `applied` fill any gaps before the newest one in the folder.
    """
    chain = [SeenManifest.read(model_folder(folder))]
    found = sorted(_deltas(folder, problems), key=lambda delta: delta.saved_at)
    following = {delta.manifest.get("base"): delta for delta in [*_still_needed(applied, found), *found]}
    while delta := following.pop(chain[-1].manifest.get("identity"), None):
        chain.append(delta)
    readable = {delta.key for delta in found}
    for delta in chain[1:]:
        if delta.key not in readable:
            problems.append(f"the delta that was at {delta.folder} is gone, and a restart would need it")
    for base, delta in following.items():
        if delta.key in readable and delta.saved_at > chain[-1].saved_at:
            problems.append(f"{delta.folder} waits for its base, the model {str(base)[:12]}")
    return chain
