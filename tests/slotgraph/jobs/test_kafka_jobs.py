"""Jobs on a Kafka topic, with librdkafka's mock cluster."""

import math

import pandas as pd
import pytest

import slotgraph as sg
from slotgraph.executor.export.chains import stored_chain
from tests.slotgraph.jobs.kafka_soak import BATCH, FIRST, counts, records, soak


def test_kills_lose_and_repeat_no_record(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTGRAPH_KAFKA_SASL_PASSWORD", "hunter2")
    soak(cluster, tmp_path, kills=3)
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    losses = pd.concat(pd.read_csv(path, sep="\t") for path in sorted(tmp_path.glob("losses/*.tsv")))
    assert losses.step.is_unique and losses.step.is_monotonic_increasing and losses.loss.iloc[-1] < 0.5


def lines(start, count):
    return ["{click}\t{key}\t{site},x,y".format(**row) + "z" * 100 for row in records(start, count)]


def test_a_bad_record_ends_a_job_which_then_goes_on_past_it(cluster, tmp_path):
    job = {
        "model": "lr",
        "train": cluster.url,
        "out": tmp_path / "run",
        "batch_size": BATCH,
        "categorical": ["key", "site"],
    }
    cluster.send(["click\tkey\tsite", *lines(0, 50)], partition=1)
    with pytest.raises(sg.DataError, match="records have no header"):
        sg.train(job)
    job["format"] = "csv,columns=click,key,site"
    cluster.send(lines(50, FIRST + 12_000), partition=1)
    cluster.send([*lines(40_000, 30), None, "maybe\tk\ts"], partition=1)
    with pytest.raises(sg.DataError, match=r"events, partition 1, offset 32562: .*The stream ended there"):
        sg.train(job)
    served, size = stored_chain(tmp_path / "run", [], []), len(counts(tmp_path / "run"))
    assert size == FIRST + 12_080
    first = pd.read_csv(min(tmp_path.glob("run/losses/*.tsv")), sep="\t").loss[0]
    assert first == pytest.approx(math.log(3) - 2 / 3 * math.log(2), abs=0.03)  # it knew only the mean

    cluster.send([*lines(50_000, 7), "perhaps\tk\ts"], partition=1)
    with pytest.raises(sg.DataError, match="more than max_bad_lines=1"):
        sg.train(job, max_bad_lines=1)
    assert counts(tmp_path / "run").ravel().tolist() == [1] * (size + 7)
    followed = stored_chain(tmp_path / "run", served, problems := [])
    assert followed[0] == served[0] and followed[-1].folder.parent.name == "deltas" and not problems
    assert followed[-1].manifest["identity"] == stored_chain(tmp_path / "run", [], [])[0].manifest["identity"]

    cluster.send([*lines(60_000, 5), "never\tk\ts"], partition=1)
    with pytest.raises(sg.DataError, match="more than max_bad_lines=1"):
        sg.train(job, max_bad_lines=1, init_from=tmp_path / "run", out=tmp_path / "next")
    assert counts(tmp_path / "next").ravel().tolist() == [1] * (size + 12)
    with pytest.raises(sg.SlotgraphError, match="each record once"):
        sg.train(job, shuffle_buffer=1000, out=tmp_path / "other")
