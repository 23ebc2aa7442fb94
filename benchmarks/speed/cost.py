"""CPU for one check: ours, Consul's and blackbox_exporter's, each counted by the answers that the fleet gave."""

import json
import time

import psutil

from benchmarks.rig import (
    FIRST_PORT,
    GRPC,
    HEARTBEAT,
    HTTP,
    Rig,
    cpu,
    fetch,
    megabytes,
    program,
    rig,
    tally,
    total,
    until,
)

Cost = dict[str, float]

_WARM_UP = 8.0


def _measure(fleet: psutil.Popen, checkers: list[psutil.Popen], seconds: float) -> Cost:
    time.sleep(_WARM_UP)
    tally(fleet)
    before = cpu(*checkers)
    time.sleep(seconds)
    used, answers = cpu(*checkers) - before, tally(fleet)["answers"]
    return {
        "microseconds": used / answers * 1e6,
        "checks_per_second": answers / seconds,
        "cores": used / seconds,
        "megabytes": sum(map(megabytes, checkers)),
    }


def _targets(count: int) -> list[str]:
    return [f"127.0.0.1:{FIRST_PORT + index}" for index in range(count)]


def ours(agents: int, workers: int, seconds: float) -> Cost:
    """With no workers, the targets are plain health servers."""
    with rig() as made:
        fleet = made.fleet(agents, workers)
        return _measure(fleet, [made.monitor(agents, workers)], seconds)


def accepted(sidecars: int, seconds: float) -> Cost:
    with rig() as made:
        monitor = made.spawn(HEARTBEAT, "monitor", "--accept", "--listen", GRPC, "--http", HTTP)
        fleet = made.fleet(sidecars, 1, "--report-to", GRPC)
        until(lambda: total(fetch("/metrics"), "heartbeat_worker_up{") == sidecars, every=2)
        return _measure(fleet, [monitor], seconds)


def consul(targets: int, seconds: float) -> Cost:
    checks = [{"id": t, "name": t, "grpc": t, "interval": "1s", "timeout": "1s"} for t in _targets(targets)]
    ports = {"dns": -1, "grpc": -1, "http": 9500, "serf_lan": 9301, "serf_wan": -1, "server": 9300}
    config = {"checks": checks, "ports": ports, "disable_update_check": True, "log_level": "error"}
    with rig() as made:
        (made.folder / "consul.json").write_text(json.dumps(config))
        fleet = made.fleet(targets, 0)
        agent = made.spawn(program("consul"), "agent", "-dev", "-bind=127.0.0.1", "-config-file=consul.json")
        return _measure(fleet, [agent], seconds)


def blackbox(targets: int, seconds: float) -> Cost:
    """The exporter together with the Prometheus that drives it."""
    with rig() as made:
        fleet = made.fleet(targets, 0)
        return _measure(fleet, [_exporter(made), _prometheus(made, targets)], seconds)


def _exporter(made: Rig) -> psutil.Popen:
    module = {"prober": "grpc", "grpc": {"tls": False, "preferred_ip_protocol": "ip4"}}
    (made.folder / "blackbox.yml").write_text(json.dumps({"modules": {"grpc": module}}))
    binary = program("prometheus-blackbox-exporter", "blackbox_exporter")
    return made.spawn(binary, "--config.file=blackbox.yml", "--web.listen-address=127.0.0.1:9115")


def _prometheus(made: Rig, targets: int) -> psutil.Popen:
    job = {
        "job_name": "grpc",
        "scrape_interval": "1s",
        "metrics_path": "/probe",
        "params": {"module": ["grpc"]},
        "static_configs": [{"targets": _targets(targets)}],
        "relabel_configs": [
            {"source_labels": ["__address__"], "target_label": "__param_target"},
            {"source_labels": ["__param_target"], "target_label": "instance"},
            {"target_label": "__address__", "replacement": "127.0.0.1:9115"},
        ],
    }
    (made.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:9090"
    return made.spawn(program("prometheus"), *flags)
