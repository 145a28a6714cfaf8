"""Finds the model and the deltas that a folder holds now."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slotgraph.executor.export.promotions import live_paths
from slotgraph.executor.export.reading import ARTIFACT, DELTA, model_folder
from slotgraph.executor.system.folders import MANIFEST, content_of, format_of
from slotgraph.graph.errors import StorageError

_MOST_SHORTCUT_DELTAS = 32  # their rows are held in memory, so a whole model is loaded now and then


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


def _reached_by_deltas(
    model: SeenManifest, served: Sequence[SeenManifest], found: Sequence[SeenManifest]
) -> list[SeenManifest]:
    """Returns the model as deltas on what is served, which are quicker to load, or else as it is."""
    leading_to = {delta.manifest.get("identity"): delta for delta in [*found, *served[1:]]}
    wanted, deltas = model.manifest.get("identity"), list[SeenManifest]()
    while served and len(deltas) < _MOST_SHORTCUT_DELTAS and (delta := leading_to.pop(wanted, None)):
        deltas.insert(0, delta)
        if (wanted := delta.manifest.get("base")) == served[0].manifest.get("identity"):
            return [served[0], *deltas]
    return [model]


def stored_chain(
    folder: Path, served: Sequence[SeenManifest], problems: list[str], *, with_deltas: bool = True
) -> list[SeenManifest]:
    """Returns the folder's model, and the deltas that follow from it. Of two for one base, the later wins.

    The deltas that are already `served` fill any gaps before the newest one in the folder. Where models are
    promoted to the folder, its record alone decides.
    """
    if live := live_paths(folder):
        return [SeenManifest.read(path, is_delta=at > 0) for at, path in enumerate(live)]
    model = SeenManifest.read(model_folder(folder))
    if not with_deltas:
        return [model]
    found = sorted(_deltas(folder, problems), key=lambda delta: delta.saved_at)
    chain = _reached_by_deltas(model, served, found)
    applied, start = served[1:], len(chain)
    following = {delta.manifest.get("base"): delta for delta in [*_still_needed(applied, found), *found]}
    while delta := following.pop(chain[-1].manifest.get("identity"), None):
        chain.append(delta)
    readable = {delta.key for delta in found}
    for delta in chain[start:]:
        if delta.key not in readable:
            problems.append(f"the delta that was at {delta.folder} is gone, and a restart would need it")
    for base, delta in following.items():
        if delta.key in readable and delta.saved_at > chain[-1].saved_at:
            problems.append(f"{delta.folder} waits for its base, the model {str(base)[:12]}")
    return chain
