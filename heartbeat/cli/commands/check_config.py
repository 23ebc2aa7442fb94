"""`heartbeat check-config`."""

from pathlib import Path
from typing import Annotated

from heartbeat.cli.output import writable, write
from heartbeat.cli.signatures import Argument
from heartbeat.core.model.target import Target
from heartbeat.core.text import count, fold, printable
from heartbeat.monitor.config.settings import load_config
from heartbeat.monitor.discovery.file import read_targets, read_text
from heartbeat.monitor.discovery.formats import is_target_list


def check_config(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Config files or target files.")],
) -> None:
    """Check config files and target files, and say what they hold.

    A config's own target files are checked with it. Nothing is looked up or called. Exits with 2 at the
    first fault.

    \b
    Examples:
      heartbeat check-config heartbeat.yaml
      heartbeat check-config targets.json hosts.txt
    """
    for path in files:
        if is_target_list(read_text(path)):
            _show_targets(path, read_targets(path, remark=_say))
            continue
        config = load_config(path)
        fixed, sources = config.fixed_targets(), config.sources()
        lists = [(Path(s.where), s.group) for s in sources if s.way == "targets-file"]
        read = [(file, read_targets(file, group, _say)) for file, group in lists]
        parts = [
            count(len(fixed), "target"),
            count(len(sources), "source"),
            count(len(config.groups), "group"),
            count(len(config.actions.rules), "rule"),
        ]
        _say(f"{path}: a valid config with {', '.join(parts)}")
        _show_groups(fixed)
        for file, targets in read:
            _show_targets(file, targets)


def _show_targets(path: Path, targets: list[Target]) -> None:
    _say(f"{path}: a valid list of {count(len(targets), 'target')}")
    _show_groups(targets)


def _show_groups(targets: list[Target]) -> None:
    """So that a list that is valid but not what was meant gets noticed."""
    groups: dict[str, dict[str, list[str]]] = {}
    for target in targets:
        host, colon, rest = target.name.partition("]:" if target.name.startswith("[") else ":")
        groups.setdefault(target.group, {}).setdefault(colon + rest, []).append(host)
    for group, ports in sorted(groups.items()):
        names = sorted(stem + port for port, hosts in ports.items() for stem in fold(hosts).split(", "))
        _say(f"  {f'group {group}' if group else 'no group'}: {', '.join(names)}")


def _say(line: str) -> None:
    write(writable(printable(line, 500)) + "\n")
