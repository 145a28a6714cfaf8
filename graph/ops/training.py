"""The ops that differentiate a program's loss."""

from dataclasses import dataclass, replace

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role, declare, expect, expect_float
from slotgraph.graph.rules import Rule, RuleSlot
from slotgraph.graph.schedules import Schedule
from slotgraph.graph.smoothing import AVERAGE, FIRST_STAMP, STAMP, Smoothing
from slotgraph.graph.specs import Spec
from slotgraph.graph.types import TensorType

GRADIENT_SUFFIX = "@GRAD"
SCHEDULES = ("1F1B", "F-then-B")


@dataclass(frozen=True)
class ClipGradByGlobalNorm(Spec):
    """Scales an optimizer's gradients down to at most this joint L2 norm. Touched table rows are included."""

    clip_norm: float

    def check(self) -> None:
        self.require(self.clip_norm > 0, "clip_norm must be positive")


def _expect_loss(loss: TensorType) -> None:
    expect_float(loss)
    expect(not loss.batched and loss.item_size == 1, "the loss must be one number; reduce it with mean()")


def _gradient_type(loss: TensorType, x: TensorType) -> TensorType:
    _expect_loss(loss)
    expect(x.is_float, "only float32 variables have gradients")
    return x


def _optimize_type(
    loss: TensorType,
    global_step: TensorType,
    *parameters: TensorType,
    rule: Rule,
    learning_rate: float | Schedule,
    l2: float,
    clip: ClipGradByGlobalNorm | None,
    smoothing: Smoothing | None = None,
) -> tuple[()]:
    _expect_loss(loss)
    return ()


def _pipeline_type(*, microbatches: int, schedule: str) -> tuple[()]:
    whole = isinstance(microbatches, int) and microbatches >= 1
    expect(whole, f"num_microbatches is a whole number from 1 up, not {microbatches!r}")
    expect(schedule in SCHEDULES, f"the schedule {schedule!r} is not one of {', '.join(SCHEDULES)}")
    return ()


declare(
    "pipeline",
    _pipeline_type,
    role=Role.EFFECT,
    for_test=lambda op: replace(op, attrs={**op.attrs, "microbatches": 1}),
)
declare("gradient", _gradient_type, role=Role.REPORT)
declare("optimize", _optimize_type, role=Role.EFFECT, for_test=lambda op: None)
# Marks a value whose gradient is fetched, so that no pass merges it with another or fuses it away.
declare("watch", lambda x: x, compute=lambda backend, x: x, role=Role.OPAQUE)


@dataclass(frozen=True)
class Update:
    """How one parameter is trained."""

    optimizer: Op
    rule: Rule
    rate_multiplier: float
    l2: float
    is_table: bool

    @property
    def smoothing(self) -> Smoothing:
        return self.optimizer.attrs.get("smoothing") or Smoothing()

    @property
    def is_lazy(self) -> bool:
        """Whether a row's decay and averaging are deferred until a step touches it."""
        return self.is_table and bool(self.smoothing.momentum or self.smoothing.table_decay)

    def rule_slots(self, name: str) -> dict[str, RuleSlot]:
        return {f"{name}@{self.rule.name}.{slot.name}": slot for slot in self.rule.slots}

    def smoothing_slots(self, name: str) -> dict[str, RuleSlot]:
        slots = [RuleSlot(AVERAGE)] if self.smoothing.momentum else []
        if self.is_lazy:
            slots.append(RuleSlot(STAMP, FIRST_STAMP, per_row=True))
        return {name + slot.name: slot for slot in slots}

    def slots(self, name: str) -> dict[str, RuleSlot]:
        """Returns all the optimizer and smoothing state of the parameter with this name."""
        return self.rule_slots(name) | self.smoothing_slots(name)

    def slot_types(self, name: str, type: TensorType) -> dict[str, TensorType]:
        return {
            own: type.with_shape((type.shape[0], 1)) if slot.per_row else type
            for own, slot in self.slots(name).items()
        }


def updates(graph: Graph) -> dict[str, Update]:
    """Returns the trained parameters and tables, by name."""
    found = {}
    for optimizer in graph.of_kind("optimize"):
        for name in optimizer.inputs[2:]:
            parameter, rule = graph.producers[name], optimizer.attrs["rule"]
            regularizer = parameter.attrs["regularizer"]
            found[name] = Update(
                optimizer,
                rule if parameter.kind == "table" else rule.for_dense,
                parameter.attrs["learning_rate"],
                optimizer.attrs["l2"] if regularizer is None else regularizer.coeff,
                parameter.kind == "table",
            )
    return found
