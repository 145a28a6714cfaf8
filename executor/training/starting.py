"""Starts a checkpoint session, for a loop over epochs or because the environment asks for one."""

import contextlib
import os
from pathlib import Path
from typing import Any, cast

from slotgraph.executor.data.datasets.pass_hooks import active_observer, observer_for_pass, observer_starters
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.scope import Scope, global_scope, latest_scope, scope_of
from slotgraph.executor.system.locations import as_path
from slotgraph.executor.training.session import Policy, Session
from slotgraph.graph.errors import ProgramError, check_count
from slotgraph.graph.program import Program

FOLDER_VARIABLE = "SLOTGRAPH_CHECKPOINT_DIR"
automatic_locks = contextlib.ExitStack()  # automatic sessions' locks, held until the process ends


def check_optional_count(name: str, value: Any, least: int) -> None:
    if value is not None:
        check_count(name, value, least, ProgramError)


def checked_policy(steps: int | None, seconds: float | None, keep: int) -> Policy:
    check_optional_count("save_every_steps", steps, 1)
    check_optional_count("keep", keep, 1)
    if seconds is not None and not seconds >= 0:
        raise ProgramError(f"save_every_seconds must not be negative, unlike {seconds}")
    return Policy(keep=keep) if steps is None and seconds is None else Policy(steps, seconds, keep)


def new_session(folder: Path, program: Program | None, scope: Scope | None, policy: Policy) -> Session:
    scope = scope or latest_scope() or global_scope()
    candidates = [program] if program else scope.trainable
    if len(candidates) != 1 or not candidates[0].graph.of_kind("optimize"):
        raise ProgramError(
            f"{len(candidates)} programs could be the one to checkpoint; say which with program="
            if len(candidates) > 1
            else "there is nothing to checkpoint: call minimize() and run the startup program first"
        )
    return Session(folder, candidates[0], scope_of(candidates[0], scope), policy, guessed=program is None)


def _start_automatic_session() -> None:
    """Starts the session that the environment asks for, once a program is ready to train.

    The whole process counts as one epoch.
    """
    folder, scope = os.environ.get(FOLDER_VARIABLE), latest_scope()
    if not folder or scope is None or not scope.trainable:
        return
    steps = os.environ.get("SLOTGRAPH_CHECKPOINT_STEPS")
    every = int(steps) if steps and steps.isdigit() else steps
    session = new_session(as_path(folder), None, None, checked_policy(every or None, None, Policy.keep))  # type: ignore[arg-type]
    session.counts_epochs = False
    with contextlib.ExitStack() as lock:
        lock.enter_context(session.locked())
        if session.series.newest(lambda checkpoint: bool(checkpoint.data["loop"])):
            notice(f"the checkpoints in {folder} are train_epoch_range's, so they wait for its loop")
            return
        session.resume()
        automatic_locks.push(lock.pop_all())
    active_observer.set(session)


observer_starters.append(_start_automatic_session)


def current_session(*, starting_pass: bool = False) -> Session | None:
    """Returns the active checkpoint session. With `starting_pass`, it starts one if the environment asks."""
    return cast("Session | None", observer_for_pass() if starting_pass else active_observer.get())
