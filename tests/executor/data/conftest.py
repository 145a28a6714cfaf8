import pytest

from slotgraph.executor import native
from slotgraph.executor.data.datasets import batching
from slotgraph.executor.data.files import chunks


@pytest.fixture
def core():
    if native.core() is None:
        pytest.skip("the native core is not in use")
    return native.core()


@pytest.fixture(params=["native", "reference"])
def either_parser(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setenv("SLOTGRAPH_NATIVE", "0")
    else:
        request.getfixturevalue("core")


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes a small file cross every boundary that a large one does."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 97)
    monkeypatch.setattr(chunks, "HEAD_BYTES", 256)
    monkeypatch.setattr(batching, "BLOCK_ROWS", 11)
