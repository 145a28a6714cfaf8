"""Records give each id no more bytes than its table needs."""

import numpy as np
import pytest

import slotgraph as sg
from slotgraph.executor.data.columns import Block, Ragged, values_of
from slotgraph.executor.data.records import Layout, RecordField, records_of


@pytest.mark.parametrize("has_lists", [False, True])
def test_ids_of_every_width_come_back_in_any_order(has_lists, kernels):
    rng, fields, columns = np.random.default_rng(0), [], {}
    for halvings, width in [(3, 1), (2, 1), (0, 1), (1, 1), (3, 3), (2, 2)]:
        is_list, most = has_lists and width == 1, 2 ** min(64 >> halvings, 63) - 1
        ids = np.append(rng.integers(most, size=100 * width - 1), most).reshape(100, width)
        fields.append(RecordField(name := f"{halvings}x{width}", ids.dtype, (width,), is_list, halvings))
        columns[name] = Ragged.from_lengths(ids, np.tile([0, 2], 50)) if is_list else ids
    layout, block, order = Layout(fields), Block(columns, 100), rng.permutation(100)
    packed = layout.pack(block)
    assert len(records_of(packed).values) == 100 * (1 + 2 + 8 + 4 + 3 + 4 + 4 * has_lists)
    for name, column in layout.unpack(packed, order).columns.items():
        np.testing.assert_array_equal(values_of(column), values_of(block.take(order).columns[name]))


@pytest.mark.parametrize("values", [253, 254, 255, 256, 65_534, 65_535, 65_536])
def test_a_vocabulary_at_the_edge_of_a_width_keeps_its_ids_apart(values, kernels):
    table = {"x": np.arange(values), "label": np.arange(values) % 2}
    spec = {"labels": [{"name": "label"}], "features": [{"name": "x", "kind": "categorical", "min_count": 1}]}
    ids = sg.fit_features(spec, table).transform(table).columns["x"]
    assert len(np.unique(ids)) == values and np.min(ids) > 0
