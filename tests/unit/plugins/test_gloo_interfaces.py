"""How a pattern such as GLOO_SOCKET_IFNAME's selects network interfaces."""

import pytest

from meshcore_gloo import _network

INTERFACES = {
    "Ethernet": "10.0.0.1",
    "Ethernet 2": "10.0.1.1",
    "ib0": "10.1.0.1",
    "lo": "127.0.0.1",
}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("Ethernet 2", ["Ethernet 2"]),  # As Windows names them.
        (" = Ethernet 2 , lo ", ["Ethernet 2", "lo"]),
        ("ib, Eth", ["ib0", "Ethernet"]),
        ("^ =Ethernet", ["Ethernet 2"]),
        ("^Eth", ["ib0"]),
    ],
)
def test_spaces_count_only_inside_a_name(monkeypatch, pattern, expected):
    monkeypatch.setattr(_network, "_interfaces", lambda: INTERFACES)
    assert _network.match_interfaces(pattern, "GLOO_SOCKET_IFNAME") == expected
