import pytest

from heartbeat.core.errors import UsageError
from heartbeat.core.model.target import Target
from heartbeat.monitor.discovery.spec import SourceSpec


def names(source):
    return [target.name for target in source.fetch()]


def test_addresses_of_a_name(zone):
    source = SourceSpec("dns", "pods.test:80/svc", "g", dns_server=zone.address).build()
    assert source.fetch() == []
    zone.records["pods.test", "A"] = ["127.0.0.2"]
    zone.failing = {"AAAA"}
    assert source.fetch() == [Target("127.0.0.2:80/svc", "127.0.0.2:80", "svc", "g")]

    zone.failing = set()
    zone.records["pods.test", "AAAA"] = ["::1"]
    assert names(source) == ["127.0.0.2:80/svc", "[::1]:80/svc"]
    for zone.failing in ({"A"}, {"AAAA"}):
        with pytest.raises(UsageError, match="SERVFAIL"):
            source.fetch()


def test_an_answer_too_large_for_a_datagram(zone):
    zone.records["pods.test", "A"] = [f"127.0.{i // 200}.{i % 200 + 1}" for i in range(1000)]
    assert len(SourceSpec("dns", "pods.test", dns_server=zone.address).build().fetch()) == 1000


def test_srv_hosts_are_resolved_by_the_server_that_named_them(zone):
    zone.records["_hb._tcp.test", "SRV"] = [
        "0 0 81 A.test.",
        "9 0 82 b.test.",
        "0 0 83 gone.test.",
        "0 0 0 .",
    ]
    zone.records |= {("A.test", "A"): ["127.0.0.2"], ("b.test", "AAAA"): ["::1"]}
    source = SourceSpec("dns-srv", "_hb._tcp.test", dns_server=zone.address).build()
    assert source.fetch() == [Target("a.test:81", "127.0.0.2:81"), Target("b.test:82", "[::1]:82")]


def test_http_sd(inventory, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    url = inventory.url.replace("//", "//me:se%40cret@") + "?key=secret"
    source = SourceSpec("http-sd", url, "default").build()
    inventory.reply = 200, '[{"targets": ["a"], "labels": {"group": "g"}}, {"targets": ["b"]}]'
    assert [(target.host, target.group) for target in source.fetch()] == [("a", "g"), ("b", "default")]
    path, headers = inventory.asked
    assert path == "/targets?key=secret"
    assert headers["Authorization"] == "Basic bWU6c2VAY3JldA=="
    assert headers["X-Prometheus-Refresh-Interval-Seconds"] == "5"

    faults = {(503, "[]"): "status 503", (200, ""): "ends too early", (200, "<html>"): "not valid JSON"}
    faults[202, "[]"] = "status 202"
    for inventory.reply, cause in faults.items():
        with pytest.raises(UsageError, match=cause) as caught:
            source.fetch()
        assert "cret" not in str(caught.value)
    for inventory.reply in ((200, "[]"), (200, "null")):
        assert source.fetch() == []
