"""The parts that click models share."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

import slotgraph as sg
from slotgraph.models import Inputs, embed

SMALL = sg.initializer.Uniform(-0.01, 0.01)


def summed(x: sg.Variable) -> sg.Variable:
    """One row for each example, whether or not x is variable-length."""
    return sg.nn.sequence_pool(x, "sum") if x.lod_level else x


def linear_term(inputs: Inputs) -> sg.Variable:
    """A bias, plus a weight for each id and each dense value, for each of the label's outputs."""
    width = inputs.task.width
    terms = embed(inputs, width, name="linear", initializer=sg.initializer.Constant(0.0))
    if inputs.dense:
        dense = sg.concat(inputs.dense)
        terms.append(sg.nn.fc(dense, width, name="linear_dense", weight_attr=SMALL, bias_attr=False))
    total = sg.sum(sg.concat(terms), 1, keepdim=True) if width == 1 else sg.sum(sg.stack(terms), 1)
    return total + sg.create_parameter([width], attr="bias")


def dense_vectors(dense: Sequence[sg.Variable], dim: int) -> list[sg.Variable]:
    """Each dense value times a vector of its own, as one [batch, values, dim], or nothing."""
    if not dense:
        return []
    values = sg.concat(dense)
    attr = sg.ParamAttr("factors_dense", initializer=SMALL)
    return [sg.unsqueeze(values, 2) * sg.create_parameter([values.shape[1], dim], attr=attr)]


def feature_matrix(inputs: Inputs, dim: int) -> sg.Variable:
    """[batch, features, dim]: the fields, the target means as one, and then each number."""
    rows = [sg.unsqueeze(vector, 1) for vector in embed(inputs, dim)]
    if inputs.target_means is not None:
        means = sg.nn.fc(inputs.target_means, dim, weight_attr=SMALL, bias_attr=False, name="target_means")
        rows.append(sg.unsqueeze(means, 1))
    return sg.concat([*rows, *dense_vectors(inputs.numbers, dim)], 1)


def dropped(x: sg.Variable, share: float) -> sg.Variable:
    return sg.nn.dropout(x, share) if share else x


def mlp(
    x: sg.Variable, sizes: Sequence[int], dropout: float, name: str = "deep", *, batch_norm: bool = False
) -> sg.Variable:
    for depth, size in enumerate(sizes):
        if batch_norm:
            x = sg.nn.fc(x, size, bias_attr=False, name=f"{name}_{depth}")
            x = sg.nn.relu(sg.nn.batch_norm(x, name=f"{name}_{depth}_norm"))
        else:
            x = sg.nn.fc(x, size, activation="relu", name=f"{name}_{depth}")
        x = dropped(x, dropout)
    return x


def summed_pairs(pairs: sg.Variable, width: int) -> sg.Variable:
    """The same sum would cancel out among several classes, so each weighs the factors in its own way."""
    return (
        sg.sum(pairs, 1, keepdim=True)
        if width == 1
        else sg.nn.fc(pairs, width, bias_attr=False, name="pairs")
    )


def only_fields(inputs: Inputs, names: Sequence[str] | None) -> Inputs:
    """With no names, all of them."""
    by_name = {field.name: field for field in inputs.fields}
    for name in (name for name in names or () if name not in by_name):
        hint = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(name, by_name, 1))
        raise sg.ProgramError(f"{name!r} is not a field of ids{hint}")
    return replace(inputs, fields=[by_name[name] for name in names or by_name])
