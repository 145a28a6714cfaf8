"""`train_epoch_range`: a loop over epochs that saves as it goes, and resumes where it was."""

import contextlib
import copy
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from slotgraph.executor.checkpoint.series import notice
from slotgraph.executor.checkpoint.session import Policy, Session
from slotgraph.executor.checkpoint.state import PathLike
from slotgraph.executor.feed.following import FOLDER_VARIABLE, active_session
from slotgraph.executor.scope import global_scope, latest_scope, scope_of
from slotgraph.graph.errors import ProgramError, SlotgraphError, check_count
from slotgraph.graph.program import Program

if TYPE_CHECKING:
    from slotgraph.executor.executor import Executor

_automatic_sessions = contextlib.ExitStack()  # their locks last as long as the process


def _check_count(name: str, value: Any, least: int) -> None:
    if value is not None:
        check_count(name, value, least, ProgramError)


def _policy(steps: int | None, seconds: float | None, keep: int) -> Policy:
    _check_count("save_every_steps", steps, 1)
    _check_count("keep", keep, 1)
    if seconds is not None and not seconds >= 0:
        raise ProgramError(f"save_every_seconds must not be negative, unlike {seconds}")
    return Policy(keep=keep) if steps is None and seconds is None else Policy(steps, seconds, keep)


def _session(folder: Path, program: Program | None, executor: "Executor | None", policy: Policy) -> Session:
    scope = executor.scope_for(program or Program()) if executor else latest_scope() or global_scope()
    candidates = [program] if program else scope.trainable
    if len(candidates) != 1 or not candidates[0].graph.of_kind("optimize"):
        raise ProgramError(
            f"{len(candidates)} programs could be the one to checkpoint; say which with program="
            if len(candidates) > 1
            else "there is nothing to checkpoint: call minimize() and run the startup program first"
        )
    return Session(folder, candidates[0], scope_of(candidates[0], scope), policy, guessed=program is None)


def start_automatic_session(folder: str) -> None:
    """The whole process counts as one epoch. Nothing starts until a program is ready to train."""
    scope = latest_scope()
    if scope is None or not scope.trainable:
        return
    steps = os.environ.get("SLOTGRAPH_CHECKPOINT_STEPS")
    every = int(steps) if steps and steps.isdigit() else steps
    session = _session(Path(folder), None, None, _policy(every or None, None, Policy.keep))  # type: ignore[arg-type]
    session.counts_epochs = False
    with contextlib.ExitStack() as lock:
        lock.enter_context(session.locked())
        if session.series.newest(lambda checkpoint: bool(checkpoint.data["loop"])):
            notice(f"the checkpoints in {folder} are train_epoch_range's, so they wait for its loop")
            return
        session.resume()
        _automatic_sessions.push(lock.pop_all())
    active_session.set(session)


class EpochRange:
    """The epochs that are still to do.

    `state` is a dict for the user's own JSON data. It is restored to what it held when the epoch began.
    """

    def __init__(
        self,
        epochs: int,
        folder: Path,
        program: Program | None,
        executor: "Executor | None",
        policy: Policy,
        patience: int | None,
        sign: int,
    ) -> None:
        self._epochs, self._folder, self._patience, self._sign = epochs, folder, patience, sign
        self._new_session = lambda: _session(folder, program, executor, policy)
        self._session: Session | None = None
        self._reported: float | None = None
        self.state: dict[str, Any] = {}
        self._features: Any = None

    @property
    def features(self) -> Any:
        """The fitted features in the checkpoints: those restored, or set here, or of the first dataset."""
        return self._session.features if self._session else self._features

    @features.setter
    def features(self, features: Any) -> None:
        self._features = features

    @property
    def _best(self) -> dict[str, Any]:
        return self._session.loop.get("best", {}) if self._session else {}

    @property
    def best_epoch(self) -> int | None:
        """The finished epoch that reported the best metric."""
        return self._best.get("epoch")

    @property
    def best_checkpoint(self) -> Path | None:
        """That epoch's checkpoint, for `load` once the loop is over."""
        return self._folder / self._best["checkpoint"] if self._best else None

    def report(self, metric: float) -> None:
        """Give this epoch's validation metric, which decides the best checkpoint and early stopping."""
        if self._session is None or active_session.get() is not self._session:
            raise ProgramError("report() belongs inside the loop over the epochs")
        self._reported = float(metric)

    def revise_best(self, metric: float | None) -> None:
        """For when validation has changed: what the best epoch scores now, or None to forget it."""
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
        session.end_epoch(
            {"state": state, "best": best}, best=improved, last=self._over(session.epoch + 1, best)
        )

    def __iter__(self) -> Iterator[int]:
        if (outer := active_session.get()) is not None and outer.unused:
            _automatic_sessions.close()  # it began with a look at the data before this loop
        elif outer is not None:
            raise ProgramError(
                f"checkpoints are already being kept, by an enclosing loop or through {FOLDER_VARIABLE}"
            )
        session = self._session = self._new_session()
        with session.locked():
            session.loop, session.features = {"state": copy.deepcopy(self.state)}, self._features
            session.resume()
            self.state.update(copy.deepcopy(session.loop.get("state", {})))
            active_session.set(session)
            try:
                with session.stops.listening():
                    while not self._over(session.epoch, self._best):
                        self._reported = None
                        yield session.epoch
                        self._end_epoch(session)
            except BaseException:
                # After a break, or beside another error, there is nobody to raise a failure to.
                try:
                    session.close()
                except SlotgraphError as error:
                    notice(f"the last checkpoint was not saved: {error}")
                raise
            finally:
                active_session.set(None)
            session.close()


def train_epoch_range(
    epochs: int,
    checkpoint_dir: PathLike | None = None,
    *,
    program: Program | None = None,
    executor: "Executor | None" = None,
    save_every_steps: int | None = None,
    save_every_seconds: float | None = None,
    keep: int = 2,
    patience: int | None = None,
    best: Literal["max", "min"] = "max",
) -> EpochRange:
    """Like `range(epochs)`, but the training inside the loop is saved, and resumed when run again.

    It saves every `save_every_steps` or `save_every_seconds` (300 if neither is given), at the end, and on
    SIGTERM or Ctrl-C. It keeps the last `keep` checkpoints and the best by the metric given to `report`,
    and stops after `patience` epochs without a better one. The state is that of the program whose startup
    program ran last, unless `program` and `executor` say otherwise.
    """
    _check_count("epochs", epochs, 0)
    _check_count("patience", patience, 1)
    folder = checkpoint_dir or os.environ.get(FOLDER_VARIABLE)
    if not folder:
        raise ProgramError(f"train_epoch_range needs checkpoint_dir, or {FOLDER_VARIABLE} in the environment")
    if best not in ("max", "min"):
        raise ProgramError(f"best is 'max' or 'min', not {best!r}")
    policy = _policy(save_every_steps, save_every_seconds, keep)
    return EpochRange(epochs, Path(folder), program, executor, policy, patience, 1 if best == "max" else -1)
