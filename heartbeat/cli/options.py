"""Options that several commands share. Each is `None` when unset, so that a config file can fill it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, overload

from heartbeat.cli.signatures import Option
from heartbeat.core.errors import UsageError
from heartbeat.core.parsing.durations import parse_duration


def option(flag: str, help: str, metavar: str | None = None, min: int | None = None) -> Option:
    """An option that is also the variable HEARTBEAT_FLAG."""
    variable = "HEARTBEAT_" + flag.removeprefix("--").replace("-", "_").upper()
    return Option(flag, envvar=variable, help=help, metavar=metavar, min=min)


@overload
def duration(text: str, flag: str, *, allow_zero: bool = False) -> float: ...
@overload
def duration(text: None, flag: str, *, allow_zero: bool = False) -> None: ...
def duration(text: str | None, flag: str, *, allow_zero: bool = False) -> float | None:
    """The seconds in an option's value, or an error that names the option."""
    try:
        return None if text is None else parse_duration(text, allow_zero=allow_zero)
    except UsageError as error:
        raise UsageError(f"{flag}: {error}") from None


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


Listen = Annotated[str | None, option("--listen", "Address for gRPC (default 127.0.0.1:7411).", "ADDRESS")]
Http = Annotated[
    str | None,
    option(
        "--http",
        "Address for the page and /metrics (default 127.0.0.1:7511); https://ADDRESS for TLS.",
        "ADDRESS",
    ),
]
TokenFile = Annotated[Path | None, option("--token-file", "File that holds the bearer token.", "FILE")]
Insecure = Annotated[
    bool, option("--insecure", "Listen beyond loopback with no token or client certificates.")
]
Retention = Annotated[
    str | None, option("--retention", "How long a worker that ended stays listed (default 1h).", "DURATION")
]
ConfirmAfter = Annotated[
    str | None,
    option(
        "--confirm-after", "Confirm a stall on a learned deadline after so long (default 2m).", "DURATION"
    ),
]
Server = Annotated[
    list[str] | None,
    option(
        "--server",
        "Daemon to ask (default: a monitor at 127.0.0.1:7411, else your sidecars here). Repeatable.",
        "ADDRESS",
    ),
]

# The credentials of a caller, by the names that Client and Fleet give them.
CALLING: dict[str, Any] = {
    "token_file": TokenFile,
    "tls_ca": Annotated[
        Path | None, option("--tls-ca", "Call out over TLS, trusting these authorities, PEM.", "FILE")
    ],
    "tls_cert": Annotated[Path | None, option("--tls-cert", "Our own certificate chain, PEM.", "FILE")],
    "tls_key": Annotated[Path | None, option("--tls-key", "The private key of --tls-cert, PEM.", "FILE")],
    "tls_server_name": Annotated[
        str | None,
        option("--tls-server-name", "Expect this name in the certificates of those we call.", "NAME"),
    ],
}

# What every daemon takes, by the names in DaemonOptions.
SERVING: dict[str, Any] = {
    "listen": Listen,
    "http": Http,
    "state_dir": Annotated[
        Path | None,
        option(
            "--state-dir",
            "Folder for history and incidents (default: under ~/.local/state/heartbeat).",
            "DIR",
        ),
    ],
    "history_retention": Annotated[
        str | None, option("--history-retention", "How long events are kept (default 30d).", "DURATION")
    ],
    **CALLING,
    "tls_client_ca": Annotated[
        Path | None,
        option("--tls-client-ca", "Require client certificates signed by these authorities, PEM.", "FILE"),
    ],
    "insecure": Insecure,
    "log_format": Annotated[LogFormat | None, option("--log-format", "Form of the log (default text).")],
}
