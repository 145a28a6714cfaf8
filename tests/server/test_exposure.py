"""Which addresses need a token. Nothing here binds any address but loopback."""

import pytest
from click.testing import CliRunner

from slotgraph.cli import slotgraph
from slotgraph.graph.errors import SlotgraphError
from slotgraph.server import running


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("SLOTGRAPH_TOKEN", raising=False)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.9.1", "::1", "::ffff:127.0.0.1"])
def test_loopback_needs_no_token(address):
    assert running.is_loopback(address)
    running.check_exposure(address, no_token=False)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1", "fe80::1%eth0"])
def test_any_other_address_needs_a_token_or_a_waiver(address, monkeypatch):
    with pytest.raises(SlotgraphError, match=r"Set SLOTGRAPH_TOKEN .* or pass --no-token"):
        running.check_exposure(address, no_token=False)
    running.check_exposure(address, no_token=True)
    monkeypatch.setenv("SLOTGRAPH_TOKEN", "sesame")
    running.check_exposure(address, no_token=False)


def test_the_command_checks_the_resolved_address_before_it_binds(tmp_path, monkeypatch):
    def bind(listener, address):
        raise OSError(0, "it came to the bind")

    def serve(*more, **variables):
        arguments = ["serve", str(tmp_path), "--host", "127.1", "--port", "0", *more]
        return CliRunner().invoke(slotgraph, arguments, env=variables)

    monkeypatch.setattr(running, "is_loopback", lambda address: False)
    monkeypatch.setattr(running.socket.socket, "bind", bind)
    assert "anyone who can reach 127.0.0.1" in str(serve().exception)
    assert "it came to the bind" in str(serve("--no-token").exception)
    assert "it came to the bind" in str(serve(SLOTGRAPH_TOKEN="sesame").exception)
    assert "is empty" in serve(SLOTGRAPH_TOKEN=" ").stderr
    assert "contradicts" in serve("--no-token", SLOTGRAPH_TOKEN="sesame").stderr
