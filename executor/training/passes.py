"""Tracks an epoch's progress: the passes that it has begun, in order, and how far each has come.

A resumed epoch runs the user's code from its top. Each pass that the code begins is matched with the
next record: a finished training pass is skipped, an unfinished one goes on, and any other runs again.
"""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slotgraph.executor.data.files import identity
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.graph.errors import ProgramError


@dataclass(eq=False)
class PassRecord:
    """How far one pass over a dataset has come."""

    fingerprint: dict[str, Any]
    cursor: Any = None  # after the last batch whose work is done
    trained: bool = False
    finished: bool = False
    totals: dict[str, Any] = field(default_factory=dict)  # train_from_dataset's counts so far
    accumulators: dict[str, Accumulator] = field(default_factory=dict)

    steps_seen: int = 0
    handed_out: Any = None  # the cursor after the batch that the user is working on
    resumable: bool = True  # whether its cursor accounts for every step of the epoch
    aside: bool = False  # it began after a step on another pass's batch, so it is part of that batch's work
    lasting: bool = False  # its iterator was made before the loop, so it goes on in the next epoch

    def to_json(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("fingerprint", "cursor", "trained", "finished", "totals")
        }


def _difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    lines = []
    for key in {**then, **now}:
        if then.get(key) == now.get(key):
            continue
        if key == "files":
            lines += identity.changes(then.get(key) or [], now.get(key) or [])
        else:
            lines.append(f"{key} was {then.get(key)!r}, and is {now.get(key)!r}")
    return lines


class PassLog:
    """One epoch's pass records, and those of an interrupted run that are still to be matched."""

    def __init__(self, steps: int, replay: Sequence[PassRecord] = (), changes: int = 0) -> None:
        self.records: list[PassRecord] = []
        self.cut_short = False  # a training pass was left early, by a break or by an error
        self._replay = deque(replay)
        self._accounted = steps  # the steps that the records explain
        self.changes = 0  # the user's changes to the state since the last pass ended
        self._restored_changes = changes

    @property
    def replaying(self) -> bool:
        return bool(self._replay)

    def repeats_change(self) -> bool:
        """Counts a user's change to the state, and returns whether the restored checkpoint already has it."""
        if self._replay:
            return True
        if not all(each.finished for each in self.records):
            return False
        self.changes += 1
        return self.changes <= self._restored_changes

    def at_rest(self, steps: int) -> bool:
        """Returns whether the records account for every step, and no training pass is unfinished."""
        return steps == self._accounted and not any(
            each.trained and not each.finished for each in self.records
        )

    def begin(self, fingerprint: Mapping[str, Any], steps: int, *, lasting: bool) -> PassRecord:
        record = PassRecord(json.loads(json.dumps(fingerprint)), steps_seen=steps, resumable=False)
        if steps != self._accounted and not all(each.finished for each in self.records):
            record.aside = True
            return record
        self.changes, self._restored_changes = 0, self._restored_changes * self.replaying
        if self._replay and (earlier := self._replay.popleft()).trained:
            if lines := _difference(earlier.fingerprint, record.fingerprint):
                skipped, going_on = "a finished pass would be skipped", "the interrupted pass must go on"
                which = skipped if earlier.finished else going_on
                listed = "".join(f"\n  {line}" for line in lines)
                raise ProgramError(f"cannot resume: {which} with the same data, but{listed}")
            record = earlier
        record.steps_seen, record.handed_out = steps, record.cursor
        record.resumable, record.lasting = steps == self._accounted, lasting
        self.records.append(record)
        return record

    def advance(self, record: PassRecord, steps: int) -> None:
        """Records that the work on the pass's latest batch is done."""
        if steps != record.steps_seen:
            if self._replay:
                raise ProgramError(
                    "cannot resume: the epoch now trains in a pass that it didn't train in before"
                )
            # A loop that took several batches before its first step reads ahead of its training.
            record.resumable &= record.trained or record.cursor is None
            record.trained, record.steps_seen = True, steps
        record.cursor = record.handed_out
        if record.resumable:
            self._accounted = steps
        # A resumed run won't begin the finished passes inside that batch again, so drop their records.
        if record in self.records and record is not self.records[-1]:
            after = self.records.index(record) + 1
            self.records[after:] = [each for each in self.records[after:] if not each.finished]

    def finish(self, record: PassRecord, steps: int, *, exhausted: bool) -> None:
        if steps != self._accounted and not self._replay:
            self.advance(record, steps)
        record.finished = True
        self.cut_short |= record.trained and not exhausted and record in self.records

    def can_save_at(self, record: PassRecord) -> bool:
        """Returns whether a checkpoint between this pass's batches could be resumed.

        It could not if the pass runs inside a batch of another training pass.
        """
        if record not in self.records or not record.resumable:
            return False
        at = self.records.index(record)
        if any(each.trained and not each.finished for each in self.records[:at]):
            return False
        # A pass that is read alongside this one, as with zip, has finished its current batch too.
        for each in self.records[at + 1 :]:
            each.cursor, each.trained = each.handed_out, True
        return True

    def next_epoch(self, steps: int) -> None:
        if any(each.trained for each in self._replay):
            raise ProgramError(
                "cannot resume: the epoch ended without coming to the pass that was interrupted"
            )
        for each in self.records:
            each.cursor = each.handed_out
            each.resumable &= each.lasting
        self.records = [
            each for each in self.records if each.trained and each.resumable and not each.finished
        ]
        self._replay.clear()
        self._accounted, self.cut_short = steps, False
        self.changes = self._restored_changes = 0
