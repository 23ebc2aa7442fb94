import asyncio
import gzip
import json
import random
import socket
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from heartbeat.core.model.states import Flag
from heartbeat.core.model.view import as_json, trouble_first
from heartbeat.monitor.web import bodies
from tests.harness import until

OPEN = ("/", "/static/app.js", "/healthz", "/metrics")
READS = ("/api/v1/status", "/ui/summary", "/ui/map", "/ui/worker?group=train&worker=a")
STACKS = "/ui/stacks?group=train&worker=a"


def names(status):
    return [worker["name"] for worker in status["workers"]]


def test_an_empty_fleet(site):
    assert site.json("/api/v1/status") == {"workers": [], "groups": [], "fleet_event": ""}
    assert site.json("/ui/map")["workers"] == []
    assert site.text("/healthz") == "ok\n"


@pytest.mark.parametrize("size", [512, 1100])
def test_status_is_the_snapshot_with_trouble_first(site, size):
    reports = [site.worker(f"w-{n}", "crashed" if n % 100 == 7 else "healthy") for n in range(size)]
    random.Random(1).shuffle(reports)
    site.report(node1=reports)
    until(lambda: site.json("/api/v1/status")["groups"][0]["state"] != "starting", "the diagnosis")

    async def listing():
        return [as_json(worker) for worker in sorted(site.monitor.snapshot().workers(), key=trouble_first)]

    status = site.json("/api/v1/status")
    assert status["workers"] == json.loads(json.dumps(site.loop.run(listing())))
    assert names(status)[:3] == ["w-7", "w-107", "w-207"]
    assert len(site.json("/ui/map")["workers"]) == size

    packed = site.request("/api/v1/status", {"Accept-Encoding": "br, gzip;q=0.5"})
    assert json.loads(gzip.decompress(packed.body))["workers"] == status["workers"]
    assert site.request("/api/v1/status", {"Accept-Encoding": "gzip;q=0"}).body.startswith(b"{")


def test_filters(site):
    odd = site.worker("c,d", group="pool", flags=(Flag.PLATEAU,), numbers={"loss": float("nan")})
    site.report(node1=[site.worker("a"), site.worker("b", "crashed"), odd])
    for query, wanted in {
        "group=train": ["b", "a"],
        "worker=c,d&worker=a": ["c,d", "a"],
        "state=Crashed,idle": ["b"],
        "flag=plateau": ["c,d"],
        "group=train&flag=plateau": [],
        "group=": ["b", "c,d", "a"],
    }.items():
        assert names(site.json(f"/api/v1/status?{query}")) == wanted, query
    pool = site.json("/api/v1/status?group=pool")
    assert [group["name"] for group in pool["groups"]] == ["pool"]
    assert pool["workers"][0]["numbers"] == {"loss": "nan"}


def test_bad_requests_get_one_line(site):
    for path, status, words in [
        ("/api/v1/status?state=dead", 400, "'dead' is not a state; use starting, healthy"),
        ("/api/v1/status?flag=%1b%ff", 400, "is not a flag"),
        ("/api/v1/status?stat=idle", 400, "'stat' is not a filter; use group, worker, state, flag"),
        ("/ui/worker", 400, "name a worker"),
        ("/ui/worker?group=g&worker=w", 404, "there is no worker 'w'"),
        ("/static/../server.py", 404, "Not Found"),
    ]:
        response = site.request(path)
        assert response.status == status and words in response.body.decode(), path
        assert response.body.decode().strip().isprintable()
    for method in ("POST", "PUT", "DELETE"):
        assert site.request("/api/v1/status", method=method).status == 405
    head = site.request("/metrics", method="HEAD")
    assert (head.status, head.body) == (200, b"")


def test_a_foreign_host_is_refused_on_loopback(site):
    for host in (
        "localhost",
        "LocalHost:1",
        "127.0.0.1:7511",
        "[::1]:7511",
        "a.localhost",
        socket.gethostname(),
    ):
        assert site.request("/healthz", {"Host": host}).status == 200, host
    for host in ("example.com", "127.0.0.1.example.com", "localhost.example.com:80", "192.0.2.1", "[", ""):
        for path in OPEN + READS:
            assert site.request(path, {"Host": host}).status in (400, 403), (host, path)


def test_stacks_always_need_the_token_and_never_take_it_from_the_address(site):
    site.report(node1=[site.worker("a")])
    assert [site.request(path).status for path in OPEN + READS] == [200] * 8
    assert site.request(STACKS).status == 401
    assert site.request(STACKS, {"Authorization": "Bearer wrong"}).status == 401
    assert site.request(f"{STACKS}&token={site.token}").status == 401
    assert json.loads(site.request(STACKS, site.authorization).body)[0]["location"] == "train.py:44"


def test_with_a_token_file_reads_need_it_too(open_site, tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    site = open_site(token_file=tmp_path / "token")
    site.report(node1=[site.worker("a")])
    assert [site.request(path).status for path in OPEN] == [200] * 4
    for path in (*READS, STACKS):
        assert site.request(path).status == 401
        assert site.request(path, site.authorization).status == 200
    for spelling in ("/%61pi/v1/status", "//api/v1/status", "/static/../ui/map", "/ui%2Fmap"):
        assert site.request(spelling).status in (401, 404), spelling


def test_every_answer_carries_the_policy(site):
    for path in ("/", "/metrics", "/nothing", STACKS):
        policy = site.request(path).getheader("Content-Security-Policy")
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_readers_share_a_scrape_that_began_after_they_asked_and_are_bounded(site, monkeypatch):
    monkeypatch.setattr(bodies, "READERS", 5)
    state = types.SimpleNamespace(renders=0, go=asyncio.Event())

    async def render(sentences):
        state.renders += 1
        await state.go.wait()
        return [str(state.renders).encode()]

    monkeypatch.setattr(site.server._exporter, "render", render)
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(site.request, "/metrics")
        until(lambda: state.renders == 1, "the first scrape")
        later = [pool.submit(site.request, "/metrics") for _ in range(5)]
        until(lambda: any(future.done() for future in later), "one too many to be refused")
        assert site.text("/healthz") == "ok\n"
        site.loop.loop.call_soon_threadsafe(state.go.set)
        assert first.result().body == b"1"
        assert sorted(future.result().status for future in later) == [200] * 4 + [503]
        assert {future.result().body for future in later if future.result().status == 200} == {b"2"}


def drained(connection):
    """How much can be read before the server ends the connection."""
    total = 0
    try:
        while data := connection.recv(1 << 20):
            total += len(data)
    except ConnectionResetError:
        pass
    return total


def test_a_reader_who_does_not_read_gives_way(site, monkeypatch):
    size = 48 << 20
    monkeypatch.setattr(bodies, "_IN_MEMORY", size)

    async def render(sentences):
        return [b"#" * (1 << 20)] * (size >> 20)

    monkeypatch.setattr(site.server._exporter, "render", render)
    with socket.create_connection(("127.0.0.1", site.port), timeout=30) as slow:
        slow.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert slow.recv(1) == b"H"
        assert len(site.request("/metrics").body) == size
        assert drained(slow) < size


def test_idle_connections_and_garbage_keep_nobody_out(site, monkeypatch, caplog):
    monkeypatch.setattr("heartbeat.system.http.CONNECTIONS", 4)
    idle = []
    for _ in range(6):
        idle.append(socket.create_connection(("127.0.0.1", site.port), timeout=30))
        assert site.text("/healthz") == "ok\n"
    assert drained(idle[0]) == 0
    idle[-1].sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer secret\x00\r\n\r\n")
    assert b" 400 " in idle[-1].recv(100)
    assert "secret" not in caplog.text
    for connection in idle:
        connection.close()
