import os

import pytest

import slotgraph as sg
from slotgraph.executor.system import kafka
from tests.server.support import wait_until


def read(reader, count):
    records = []
    wait_until(lambda: records.extend(reader.read()) or len(records) >= count)
    return records


def values(records):
    return sorted(int(each.value) for each in records)


def test_partitions_are_merged_by_time_while_it_catches_up(cluster, monkeypatch):
    monkeypatch.setattr(kafka, "_MOST_HELD", 40)
    monkeypatch.setattr(kafka, "_RECORDS_AT_ONCE", 50)
    for time in range(1, 41):
        cluster.send([str(time)] * 10, partition=0 if time > 25 else 1 + time % 2, timestamp=time)
    reader = kafka.TopicReader(cluster.url)
    assert [int(each.value) for each in read(reader, 400)] == sorted([*range(1, 41)] * 10)
    wait_until(lambda: not reader.read() and reader.has_caught_up)


def test_it_outlasts_its_brokers_and_finds_added_partitions(cluster, monkeypatch):
    monkeypatch.setattr(kafka, "_METADATA_SECONDS", 0.1)
    cluster.send(map(str, range(40)))
    listed = kafka.TopicReader._partitions
    with monkeypatch.context() as patch:  # the mock cluster cannot add a partition, so one is hidden at first
        patch.setattr(kafka.TopicReader, "_partitions", lambda *given: listed(*given)[:-1])
        records = read(reader := kafka.TopicReader(cluster.url), 30)
    records += read(reader, 10)
    cluster.set_brokers("down")
    wait_until(lambda: records.extend(reader.read()) or "waiting for the brokers" in str(reader.warnings))
    cluster.set_brokers("up")
    cluster.send(map(str, range(40, 80)))
    assert values(records + read(reader, 40)) == list(range(80))


def test_offsets_that_are_gone_are_an_error_whose_advice_works(cluster, monkeypatch):
    for number in range(20):
        cluster.send([f"{number:500000}"], partition=0)
    for offsets, message in (
        ({0: 1}, r"partition 0: offsets 1 to \d+ expired"),
        ({0: 20, 1: 5}, "past its end"),
    ):
        with pytest.raises(sg.DataError, match=f"{message}.*SLOTGRAPH_KAFKA_AUTO_OFFSET_RESET=earliest"):
            read(kafka.TopicReader(cluster.url, offsets), 1)
    monkeypatch.setenv("SLOTGRAPH_KAFKA_AUTO_OFFSET_RESET", "earliest")
    first = read(reader := kafka.TopicReader(cluster.url, {0: 1}), 1)[0]
    assert first.offset == int(first.value) > 1 and f"from offset {first.offset}" in reader.warnings[0]
    monkeypatch.setenv("SLOTGRAPH_KAFKA_AUTO_OFFSET_RESET", "latest")
    assert kafka.TopicReader(cluster.url).start == {0: 20, 1: 0, 2: 0, 3: 0}


def test_settings_come_from_a_file_and_then_the_environment(cluster, tmp_path, monkeypatch):
    (file := tmp_path / "client.properties").write_text(
        "\ufeff# ours\r\nsasl.username = me\r\nsasl.password=a=b\r\n"
    )
    monkeypatch.setenv("SLOTGRAPH_KAFKA_CONFIG", os.fspath(file))
    monkeypatch.setenv("SLOTGRAPH_KAFKA_SASL_USERNAME", "you")
    assert kafka.user_settings() == {"sasl.username": "you", "sasl.password": "a=b"}
    for text, message in [
        ("sasl.password hunter2", "client.properties:1: a line"),
        ("sasl.pasword=hunter2", "sasl.pasword"),
        ("enable.auto.commit=true", "sets Kafka's enable.auto.commit itself"),
    ]:
        file.write_text(text)
        with pytest.raises(sg.DataError, match=message) as raised:
            kafka.TopicReader(cluster.url)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(sg.DataError, match="SLOTGRAPH_KAFKA_CONFIG"):
        kafka.parsed(cluster.url.replace("//", "//me:hunter2@"))


def test_brokers_that_are_down_at_the_start_are_an_error(cluster, monkeypatch):
    monkeypatch.setattr(kafka, "PATIENCE_SECONDS", 1)
    cluster.set_brokers("down")
    with pytest.raises(sg.DataError, match=r"cannot use kafka://.*Connection refused"):
        kafka.TopicReader(cluster.url)
    with pytest.raises(sg.DataError, match="cannot use kafka://"):
        kafka.TopicWriter(cluster.url, 0.2).write([b"1"])
