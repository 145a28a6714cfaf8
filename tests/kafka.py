"""librdkafka's own mock cluster, on loopback. It speaks the real protocol."""

import ctypes as c
import json
from pathlib import Path

import confluent_kafka


def _library():
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    library = c.CDLL(next(path for path in mapped if "librdkafka" in Path(path).name))
    for name in ("conf_new", "new", "mock_cluster_new"):
        getattr(library, f"rd_kafka_{name}").restype = c.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = c.c_char_p
    return library


class Cluster:
    """Three brokers, with a topic `events` of four partitions, each of which keeps its last 5 MB."""

    brokers, partitions = (1, 2, 3), 4

    def __init__(self):
        self._library = library = _library()
        settings, error = c.c_void_p(library.rd_kafka_conf_new()), c.create_string_buffer(512)
        library.rd_kafka_conf_set(settings, b"log_level", b"0", error, 512)
        self._owner = c.c_void_p(library.rd_kafka_new(0, settings, error, 512))
        self._cluster = c.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, len(self.brokers)))
        self.call("topic_create", b"events", self.partitions, 1)
        servers = self.call("cluster_bootstraps").decode()
        assert all(each.startswith("127.0.0.1:") for each in servers.split(","))
        self.url, self._sent = f"kafka://{servers}/events", 0
        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": servers, "enable.idempotence": True, "log_level": 0}
        )

    def call(self, name, *arguments):
        return getattr(self._library, f"rd_kafka_mock_{name}")(self._cluster, *arguments)

    def send(self, values, partition=None, **options):
        """To each partition in turn, unless one is named."""
        for value in values:
            self._sent += 1
            own = self._sent % self.partitions if partition is None else partition
            value = json.dumps(value) if isinstance(value, dict) else value
            self._producer.produce("events", value, partition=own, **options)
        assert self._producer.flush(60) == 0

    def set_brokers(self, state):
        for broker in self.brokers:
            self.call(f"broker_set_{state}", broker)

    def close(self):
        del self._producer
        self.call("cluster_destroy")
        self._library.rd_kafka_destroy(self._owner)
