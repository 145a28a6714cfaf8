"""`train_epoch_range`: a loop over epochs that saves as it goes, and resumes where it was."""

import copy
import json
import math
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, Literal

from slotgraph.executor.data.datasets.pass_hooks import active_observer
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.system.locations import PathLike, as_path
from slotgraph.executor.training.executor import Executor
from slotgraph.executor.training.session import Policy, Session
from slotgraph.executor.training.starting import (
    FOLDER_VARIABLE,
    automatic_locks,
    check_optional_count,
    checked_policy,
    current_session,
    new_session,
)
from slotgraph.graph.errors import ProgramError, SlotgraphError
from slotgraph.graph.program import Program


class EpochRange:
    """An iterable over the epochs that remain to be trained.

    `state` is a dict for the user's own JSON data. It is restored to what it held when the epoch began.
    """

    def __init__(
        self,
        epochs: int,
        folder: Path,
        program: Program | None,
        executor: Executor | None,
        policy: Policy,
        patience: int | None,
        sign: int,
    ) -> None:
        self._epochs, self._folder, self._patience, self._sign = epochs, folder, patience, sign
        self._new_session = lambda: new_session(
            folder, program, executor.scope_for(program or Program()) if executor else None, policy
        )
        self._session: Session | None = None
        self._reported: float | None = None
        self.state: dict[str, Any] = {}
        self._features: Any = None
        self.restarts_epoch = False  # if it resumes in the middle of one

    @property
    def features(self) -> Any:
        """The fitted features in the checkpoints: restored, set here, or else the first dataset's."""
        return self._session.features if self._session else self._features

    @features.setter
    def features(self, features: Any) -> None:
        self._features = features

    @property
    def _best(self) -> dict[str, Any]:
        return self._session.loop.get("best", {}) if self._session else {}

    @property
    def cursors(self) -> list[Any]:
        return self._session.cursors if self._session else []

    @property
    def best_epoch(self) -> int | None:
        """The finished epoch that reported the best metric."""
        return self._best.get("epoch")

    @property
    def best_checkpoint(self) -> Path | None:
        """The best epoch's checkpoint, for `load` once the loop is over."""
        return self._folder / self._best["checkpoint"] if self._best else None

    def report(self, metric: float) -> None:
        """Records this epoch's validation metric, which decides the best checkpoint and early stopping."""
        if self._session is None or active_observer.get() is not self._session:
            raise ProgramError("report() belongs inside the loop over the epochs")
        self._reported = float(metric)

    def revise_best(self, metric: float | None) -> None:
        """Replaces the best epoch's metric after the validation set has changed.

        None forgets the best epoch.
        """
        if self._session and self._best:
            self._session.loop["best"] = {} if metric is None else self._best | {"value": metric}

    def _over(self, epoch: int, best: dict[str, Any]) -> bool:
        stale = self._patience is not None and bool(best) and epoch - 1 - best["epoch"] >= self._patience
        return epoch >= self._epochs or stale

    def _end_epoch(self, session: Session) -> None:
        best, value = self._best, self._reported
        if value is None and self._patience is not None and not best:
            raise ProgramError("patience needs a metric: call report() on the range, inside the loop")
        improved = value is not None and (
            not best
            or self._sign * value > self._sign * best["value"]
            or (math.isnan(best["value"]) and not math.isnan(value))
        )
        best = {"epoch": session.epoch, "value": value} if improved else best
        try:
            state = json.loads(json.dumps(self.state, default=lambda value: value.tolist()))
        except (AttributeError, TypeError, ValueError) as error:
            raise ProgramError(f"the range's state must be JSON data: {error}") from None
        last = self._over(session.epoch + 1, best)
        session.end_epoch({"state": state, "best": best}, best=improved, last=last)

    def __iter__(self) -> Generator[int, None, None]:
        if (outer := current_session()) is not None and outer.unused:
            automatic_locks.close()  # an automatic session began when the data was read before this loop
        elif outer is not None:
            raise ProgramError(
                f"checkpoints are already being kept, by an enclosing loop or through {FOLDER_VARIABLE}"
            )
        session = self._session = self._new_session()
        with session.locked():
            session.loop, session.features = {"state": copy.deepcopy(self.state)}, self._features
            session.resume()
            if self.restarts_epoch:
                session.restart_epoch()
            self.state.update(copy.deepcopy(session.loop.get("state", {})))
            active_observer.set(session)
            try:
                with session.stops.listening():
                    while not self._over(session.epoch, self._best):
                        self._reported = None
                        yield session.epoch
                        self._end_epoch(session)
            except BaseException:
                # After a break, or during another error, a failed save cannot be raised, so it is printed.
                try:
                    session.close()
                except SlotgraphError as error:
                    notice(f"the last checkpoint was not saved: {error}")
                raise
            finally:
                active_observer.set(None)
            session.close()


def train_epoch_range(
    epochs: int,
    checkpoint_dir: PathLike | None = None,
    *,
    program: Program | None = None,
    executor: Executor | None = None,
    save_every_steps: int | None = None,
    save_every_seconds: float | None = None,
    keep: int = 2,
    patience: int | None = None,
    best: Literal["max", "min"] = "max",
) -> EpochRange:
    """Returns epochs like `range(epochs)`, but saves the training in the loop, and resumes it on a rerun.

    It saves every `save_every_steps` or `save_every_seconds` (300 if neither is given), at the end, and on
    SIGTERM or Ctrl-C. It keeps the last `keep` checkpoints and the best by the metric given to `report`,
    and stops after `patience` epochs without a better one. The state is that of the program whose startup
    program ran last, unless `program` and `executor` say otherwise.
    """
    check_optional_count("epochs", epochs, 0)
    check_optional_count("patience", patience, 1)
    folder = checkpoint_dir or os.environ.get(FOLDER_VARIABLE)
    if not folder:
        raise ProgramError(f"train_epoch_range needs checkpoint_dir, or {FOLDER_VARIABLE} in the environment")
    if best not in ("max", "min"):
        raise ProgramError(f"best is 'max' or 'min', not {best!r}")
    policy = checked_policy(save_every_steps, save_every_seconds, keep)
    return EpochRange(
        epochs, as_path(folder), program, executor, policy, patience, 1 if best == "max" else -1
    )
