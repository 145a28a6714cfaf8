"""Stores promoted models in a folder, and switches between them."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.export.chains import SeenManifest, stored_chain
from slotgraph.executor.export.promotions import Kept, Promotions
from slotgraph.executor.export.reading import ARTIFACT, DELTA
from slotgraph.executor.export.writing import write_artifact
from slotgraph.executor.system.claims import claimed
from slotgraph.executor.system.folders import content_of, format_of
from slotgraph.graph.errors import StorageError
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.run.folder import CHECKPOINTS, MODEL, strict_json

_MODELS = "models"


def _bytes_in(folder: Path) -> int:
    stored = SeenManifest.read(folder, is_delta=format_of(folder) == DELTA.name)
    content = content_of(folder, stored.manifest)
    return sum((content / name).stat().st_size for name in stored.manifest["checksums"])


def _watermark(artifact: Artifact) -> float | None:
    watermark = artifact.features.watermark if artifact.features else -math.inf
    return watermark if math.isfinite(watermark) else None


class Shelf:
    """A folder of promoted models, as it was when it was opened. Opening it writes nothing."""

    def __init__(self, folder: Path) -> None:
        if (folder / CHECKPOINTS).is_dir() or format_of(folder):
            raise JobError(
                f"{folder} is a run or a model; give --to a folder of its own, for the server to watch"
            )
        self.folder, self._stored = folder, Promotions.read(folder)
        self.record = self._stored or Promotions()
        if not self._stored and (folder / MODEL).is_dir():  # a server may be watching it already
            chain = [
                str(each.folder).removeprefix(str(folder)).strip("/") for each in stored_chain(folder, [], [])
            ]
            artifact = Artifact.open([folder / each for each in chain])
            self.record = Promotions([Kept(artifact.identity, chain, _watermark(artifact))])

    @property
    def live(self) -> Kept | None:
        return self.record.kept[-1] if self.record.kept else None

    def paths(self, kept: Kept) -> list[Path]:
        return [self.folder / each for each in kept.chain]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with claimed(self.folder):
            if Promotions.read(self.folder) != self._stored:
                raise JobError(f"another model went live in {self.folder} meanwhile; run this again")
            yield

    def _switch(self, kept: list[Kept], entry: Mapping[str, Any]) -> None:
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "model": kept[-1].model, **entry}
        record = Promotions(kept, [*self.record.history, strict_json(entry)])
        record.write(self.folder)
        self.record = self._stored = record
        needed = {path for each in kept for path in each.chain}
        for path in (self.folder / _MODELS).glob("[0-9]" * 6):
            if f"{_MODELS}/{path.name}" not in needed:
                with contextlib.suppress(StorageError):  # the next promotion tries again
                    (DELTA if format_of(path) == DELTA.name else ARTIFACT).remove(path)

    def _delta_is_smaller(self, model: Artifact, whole: Path, delta: Path) -> bool:
        """Writes a delta on the live model. With the deltas before it, it must be smaller than the model."""
        if not self.live:
            return False
        try:
            base = Artifact.open(paths := self.paths(self.live))
        except StorageError:  # a forced promotion may be replacing a damaged model
            return False
        if base.precision != model.precision:
            return False
        write_artifact(delta, model.graph, model.feeds, model.arrays, model.data, base=base)
        return sum(map(_bytes_in, [*paths[1:], delta])) < _bytes_in(whole)

    def publish(self, whole: Path, keep: int, entry: Mapping[str, Any]) -> bool:
        """Makes the model in a local folder live. Returns whether it went as a delta."""
        model, name = Artifact.open(whole, copy=False), f"{_MODELS}/{len(self.record.history) + 1:06}"
        with tempfile.TemporaryDirectory() as scratch:
            is_delta = self._delta_is_smaller(model, whole, delta := Path(scratch, "delta"))
            with self._changing():
                if found := format_of(self.folder / name):  # a promotion was killed before it switched
                    (DELTA if found == DELTA.name else ARTIFACT).remove(self.folder / name)
                with (DELTA if is_delta else ARTIFACT).replacing(self.folder / name) as new:
                    shutil.move(delta if is_delta else whole, new)
                chain = [*(self.live.chain if self.live and is_delta else ()), name]
                kept = [*self.record.kept, Kept(model.identity, chain, _watermark(model))]
                self._switch(
                    kept[-keep:], {"action": "promote", "stored_as": name, "is_delta": is_delta, **entry}
                )
        return is_delta

    def undo(self) -> None:
        if len(kept := self.record.kept) < 2:
            raise JobError(f"{self.folder} keeps no earlier model to go back to")
        Artifact.open(self.paths(kept[-2]))  # which checks it
        with self._changing():
            self._switch(kept[:-1], {"action": "undo", "replaced": kept[-1].model})
