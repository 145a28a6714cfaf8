"""What a run keeps of itself in its checkpoints, so that it resumes whatever the defaults become."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slotgraph.executor.checkpoint.format import Checkpoint
from slotgraph.executor.checkpoint.series import Series
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.files.identity import Identities
from slotgraph.executor.data.files.streams import Offsets, topic_name
from slotgraph.graph import serialization
from slotgraph.graph.ir import Graph
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.plan import Plan
from slotgraph.jobs.run.folder import CHECKPOINTS
from slotgraph.jobs.run.migration import migrated
from slotgraph.jobs.scoring.model import Notes, Prediction, Signature
from slotgraph.jobs.settings.optimizers import Pace

FORMAT, VERSION = "slotgraph-run", 1


@dataclass(frozen=True)
class StoredRun:
    """A run's plan, program and features, with what its program was built from."""

    plan: Plan
    graph: Graph
    features: FittedFeatures
    signature: Signature
    pace: Pace
    class_shares: dict[str, list[float]]
    side_files: Identities  # the joined tables and pretrained vectors, which are read only once
    probes: Sequence[int] = ()  # hashes of some of the rows in its target means
    counted: Identities = ()  # the files in its target means
    offsets: dict[str, Offsets] = field(default_factory=dict)  # how far it has trained in each topic
    epochs_done: int = 0
    is_reordered: bool = False  # the release that began its epoch took a log of events in another order

    def to_json(self) -> dict[str, Any]:
        """Returns what goes into the loop's state. A checkpoint holds the program and the features itself."""
        same = {
            key: getattr(self, key) for key in ("signature", "pace", "class_shares", "side_files", "probes")
        }
        return {"format": FORMAT, "version": VERSION, "plan": self.plan.to_json(), **same}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "StoredRun | None":
        """Returns None for a checkpoint that no job wrote."""
        state = checkpoint.data.get("loop", {}).get("state", {})
        if not ({"run", "settings"} & state.keys() and (features := checkpoint.extras.features())):
            return None
        graph = serialization.from_document(checkpoint.data["program"])
        if "run" in state:
            serialization.check_format(state["run"], FORMAT, VERSION, str(checkpoint.folder))
        run = state.get("run") or migrated(state, features.spec.labels, graph)
        scores, *others = run["signature"] or ([], {}, {})
        signature = Signature([Prediction(*each) for each in scores], *others)
        reached = {
            topic_name(each["fingerprint"]["files"][0][0]): each["cursor"]["offsets"]
            for each in checkpoint.data["passes"]
            if "offsets" in (each["cursor"] or ())
        }
        return cls(
            Plan.from_json(run["plan"]),
            graph,
            features,
            signature,
            Pace(*run["pace"]),
            run["class_shares"],
            run["side_files"],
            probes=run.get("probes", ()),
            counted=state.get("counted", ()),
            offsets=state.get("offsets", {}) | reached,
            epochs_done=len(state["epochs"]),
            is_reordered="run" not in state and features.spec.reads_events,
        )

    @classmethod
    def open(cls, folder: Path) -> "StoredRun | None":
        """Reads a run's newest whole checkpoint. Returns None if it has none."""

        def read(checkpoint: Checkpoint) -> StoredRun:
            if (stored := cls.of(checkpoint)) is None:
                problem = "holds checkpoints that `slotgraph train` didn't write"
                raise JobError(f"{folder / CHECKPOINTS} {problem}; choose another --out")
            return stored

        return Series(folder / CHECKPOINTS).newest(read)

    @property
    def notes(self) -> Notes:
        """What its model says of it."""
        plan, explained = self.plan, self.plan.explained()
        return Notes(
            explained["model.name"][0],
            plan.metrics,
            plan.stop_on,
            plan.exclude_seen,
            bool(plan.pipe_command),
            self.signature.towers,
            plan=explained,
            chosen=plan.chosen | plan.model_dump(include={"target_means", "target_counts", "negatives_kept"}),
            class_shares=self.class_shares,
            counted=self.counted,
            probes=self.probes,
            offsets=self.offsets,
        )
