"""Optimizers. On a table each is lazy: rows that a batch doesn't touch, and their state, stay as they are."""

import copy
from collections.abc import Sequence
from typing import Any

from slotgraph.graph import rules
from slotgraph.graph.analysis import reaching
from slotgraph.graph.builder import state, training
from slotgraph.graph.builder.click_counts import counting_tables
from slotgraph.graph.initializers import Constant
from slotgraph.graph.ops.state import L2Decay
from slotgraph.graph.ops.training import ClipGradByGlobalNorm, updates
from slotgraph.graph.program import Program, Variable, program_of, variables
from slotgraph.graph.schedules import Schedule
from slotgraph.graph.smoothing import AVERAGE, Smoothing
from slotgraph.graph.source import fail
from slotgraph.graph.specs import plain

Rate = float | Schedule
Decay = float | L2Decay | None
Clip = ClipGradByGlobalNorm | None


class Optimizer:
    """The base of all optimizers. It clips the gradients, adds L2 decay, and then applies its update rule."""

    def __init__(self, rule: rules.Rule, learning_rate: Rate, weight_decay: Decay, grad_clip: Clip) -> None:
        rate = plain(learning_rate)
        if not (isinstance(rate, Schedule) or (isinstance(rate, int | float) and rate >= 0)):
            fail(f"learning_rate is a number from 0 up, or a schedule, not {learning_rate!r}")
        if not isinstance(grad_clip, ClipGradByGlobalNorm | None):
            fail(f"grad_clip is a ClipGradByGlobalNorm, not {grad_clip!r}")
        decay = weight_decay if isinstance(weight_decay, L2Decay) else L2Decay(weight_decay or 0.0)
        self._attrs: dict[str, Any] = {
            "rule": rule,
            "learning_rate": rate,
            "l2": decay.coeff,
            "clip": grad_clip,
        }

    def minimize(
        self, loss: Variable, *, parameters: Sequence[Variable | str] | None = None
    ) -> list[Variable]:
        """Makes every run of the loss's program a training step. Returns the parameters that it trains.

        Several optimizers can share one loss, each with `parameters` of its own. Without `parameters`, an
        optimizer takes all that the loss depends on and that no earlier optimizer has taken.
        """
        program = program_of(*variables("minimize", loss))
        training.check_single_loss(program, loss)
        counters = [
            name for name in counting_tables(program.graph) if _obstacles(program, loss)[name] is None
        ]
        if counters:
            SGD(1.0)._train(program, loss, list(map(program.var, counters)))
        return self._train(program, loss, _choose(program, loss, parameters))

    def _train(self, program: Program, loss: Variable, chosen: list[Variable]) -> list[Variable]:
        program.append("optimize", [loss, state.global_step(program), *chosen], **self._attrs)
        trained_by = updates(program.graph)
        for parameter in chosen:
            update = trained_by[parameter.name]
            slots = update.slot_types(parameter.name, parameter.type)
            for name, slot in update.slots(parameter.name).items():
                state.initialize(program, name, slots[name], Constant(slot.initial))
        if program not in (trained := program.paired_startup().trained):
            trained.append(program)
        return chosen


def smoothed(optimizer: Optimizer, smoothing: Smoothing) -> Optimizer:
    """Returns a copy of the optimizer that also decays tables and averages weights.

    Read its weights through `checkpoint.settling`.
    """
    other = copy.copy(optimizer)
    other._attrs = optimizer._attrs | {"smoothing": smoothing}
    return other


def average_statistics(program: Program, momentum: float) -> None:
    """Keeps moving averages of the batch norm statistics, over the same steps as the averaged weights."""
    operands = {name for op in program.graph.of_kind("batch_norm") for name in op.inputs}
    for own in [program.var(op.output) for op in program.graph.of_kind("state") if op.output in operands]:
        average = state.make_state(program, own.name + AVERAGE, own.shape, 0.0)
        program.append("assign", [average, average + (1 - momentum) * (own - average)])


def _obstacles(program: Program, loss: Variable) -> dict[str, str | None]:
    """Returns, for each parameter, why a new optimizer cannot train it, or None if it can."""
    taken, reached = updates(program.graph), reaching(program.graph, loss.name)
    return {
        each.name: "is frozen"
        if not each.op.attrs["trainable"]
        else "already has an optimizer"
        if each.name in taken
        else None
        if each.name in reached
        else "has no effect on the loss"
        for each in program.all_parameters()
    }


def trainable(loss: Variable) -> list[Variable]:
    """Returns the parameters that a new optimizer of this loss would train."""
    obstacles, counters = _obstacles(program := program_of(loss), loss), counting_tables(program.graph)
    return [program.var(name) for name, obstacle in obstacles.items() if not (obstacle or name in counters)]


def _choose(program: Program, loss: Variable, wanted: Sequence[Variable | str] | None) -> list[Variable]:
    obstacles = _obstacles(program, loss)
    if wanted is None:
        names = [name for name, obstacle in obstacles.items() if obstacle is None]
    else:
        names = list(
            dict.fromkeys(program.var(each).name if isinstance(each, str) else each.name for each in wanted)
        )
    for name in names:
        if obstacle := obstacles.get(name, "is not a parameter"):
            fail(f"minimize: {name!r} {obstacle}")
    if not names:
        fail(f"minimize: {loss.name!r} depends on no trainable parameter that is without an optimizer")
    return [program.var(name) for name in names]


class SGD(Optimizer):
    """Plain gradient descent."""

    def __init__(self, learning_rate: Rate, *, weight_decay: Decay = None, grad_clip: Clip = None) -> None:
        super().__init__(rules.SGDRule(), learning_rate, weight_decay, grad_clip)


class Momentum(Optimizer):
    """Gradient descent with momentum, or with Nesterov momentum if `use_nesterov` is set."""

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.9,
        *,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(rules.MomentumRule(momentum, use_nesterov), learning_rate, weight_decay, grad_clip)


class Adagrad(Optimizer):
    """Divides each step by the root of that element's summed squared gradients, plus `epsilon`."""

    _rule: type[rules.AdagradRule] = rules.AdagradRule

    def __init__(
        self,
        learning_rate: Rate,
        *,
        epsilon: float = 1e-6,
        initial_accumulator_value: float = 0.0,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(
            self._rule(epsilon, initial_accumulator_value), learning_rate, weight_decay, grad_clip
        )


class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table. Dense parameters get plain Adagrad."""

    _rule = rules.RowWiseAdagradRule


class Adam(Optimizer):
    """Adam. Its bias correction counts the program's steps, not each row's."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        lazy_mode: bool = True,
    ) -> None:
        if not lazy_mode:
            fail(
                "Adam is always lazy on a table; to update all of one in every step, give it is_sparse=False"
            )
        super().__init__(rules.AdamRule(beta1, beta2, epsilon, 0.0), learning_rate, weight_decay, grad_clip)


class AdamW(Optimizer):
    """Adam with decoupled weight decay: each step shrinks the weights by learning rate * `weight_decay`."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(rules.AdamRule(beta1, beta2, epsilon, weight_decay), learning_rate, None, grad_clip)


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013). `l1` sets weak weights to exactly zero."""

    def __init__(
        self,
        learning_rate: Rate,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 1.0,
        grad_clip: Clip = None,
    ) -> None:
        super().__init__(rules.FtrlRule(l1, l2, beta), learning_rate, None, grad_clip)
