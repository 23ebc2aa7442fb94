"""The settings that `run`, `agent` and `monitor` share."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DaemonOptions:
    """What every daemon is told, whether by flags, variables or a file."""

    listen: str | None = None
    http: str | None = None
    state_dir: Path | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tls_ca: Path | None = None  # This and the next are for a monitor's calls to its targets.
    tls_server_name: str | None = None
    insecure: bool = False
    retention: float | None = None
    history_retention: float | None = None
    log_format: str | None = None
