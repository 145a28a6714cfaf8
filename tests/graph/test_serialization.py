import json
from dataclasses import dataclass

import pytest

import slotgraph as sg
from slotgraph.graph.initializers import Initializer
from tests.random_programs import random_program


@pytest.mark.parametrize("seed", range(10))
def test_round_trip(seed, program):
    program.random_seed = seed
    random_program(seed)
    for original in (program, program.startup, program.clone(for_test=True)):
        loaded = sg.Program.from_json(original.to_json())
        assert str(loaded) == str(original)
        assert [dict(op.attrs) for op in loaded.graph.ops] == [dict(op.attrs) for op in original.graph.ops]
        assert loaded.random_seed == seed


def test_a_loaded_program_can_be_extended_without_clashing_names(program):
    hidden = sg.nn.fc(sg.data("x", [-1, 2]), 2)
    loaded = sg.Program.from_json(program.to_json())
    with sg.program_guard(loaded, sg.Program()):
        sg.nn.fc(loaded.var(hidden.name), 2)
    assert [each.name for each in loaded.all_parameters()] == ["fc_0.w", "fc_0.b", "fc_1.w", "fc_1.b"]


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("version 2.*upgrade", lambda document: document.update(version=2)),
        ("not in the slotgraph-program format", lambda document: document.pop("format")),
        ("no op called 'eval'", lambda document: document["ops"][-1].update(op="eval")),
        ("'x' is missing", lambda document: document["ops"].pop(0)),
        (
            "unknown record",
            lambda document: document["ops"][1]["attrs"].update(regularizer={"record": "Popen"}),
        ),
        ("inner sizes", lambda document: document["ops"][0]["attrs"].update(shape=[-1, 5])),
    ],
)
def test_a_damaged_program_is_refused(program, message, damage):
    sg.nn.fc(sg.data("x", [-1, 2]), 2)
    document = json.loads(program.to_json())
    damage(document)
    with pytest.raises(sg.StorageError, match=message):
        sg.Program.from_json(json.dumps(document))


def test_a_program_never_holds_a_users_code():
    @dataclass(frozen=True)
    class Mine(Initializer):
        pass

    with pytest.raises(sg.ProgramError, match="plain data only"):
        sg.create_parameter([2], attr=Mine())
