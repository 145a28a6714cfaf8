"""What a job on a stream writes with every checkpoint: its model, a delta to it, and its batches' losses."""

import contextlib
from pathlib import Path

from slotgraph.executor.export.reading import DELTA
from slotgraph.executor.system.folders import MANIFEST
from slotgraph.executor.system.locations import write_file
from slotgraph.executor.training.dataset_pass import StepInfo
from slotgraph.graph.errors import StorageError
from slotgraph.jobs.progress import log
from slotgraph.jobs.run.folder import DELTAS, LOSSES, MODEL
from slotgraph.jobs.scoring.model import Model

_KEPT_DELTAS = 8  # a server that is further behind loads the whole model


class Publisher:
    """Notes each batch's loss, and publishes a run as it stands."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._losses: list[tuple[int, int, float]] = []

    def note(self, step: StepInfo, earlier_steps: int) -> None:
        self._losses.append((earlier_steps + step.steps, step.batch.size, step.loss))

    def publish(self, model: Model) -> None:
        losses, self._losses, whole = self._losses, [], self._folder / MODEL
        if losses:
            steps, sizes, values = zip(*losses, strict=True)
            text = "step\texamples\tloss\n" + "".join("{}\t{}\t{:.6g}\n".format(*each) for each in losses)
            write_file(self._folder / LOSSES / f"{steps[0]:012}.tsv", text.encode())
            mean = sum(size * value for size, value in zip(sizes, values, strict=True)) / sum(sizes)
            log(f"step {steps[-1]:,}: loss {mean:.4f} on {sum(sizes):,} examples, before it trained on them")
        # The delta comes first, so that a server never needs the whole model.
        if losses and (whole / MANIFEST).exists():
            with contextlib.suppress(StorageError):  # the base may be damaged, and is about to be replaced
                model.save(self._folder / DELTAS / f"{losses[-1][0]:012}", base=whole)
                for old in sorted((self._folder / DELTAS).glob("[0-9]" * 12))[:-_KEPT_DELTAS]:
                    DELTA.remove(old)
        model.save(whole)
