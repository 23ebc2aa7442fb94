"""Lists of targets: Prometheus's file_sd in JSON or YAML, or one target a line."""

import re
from collections.abc import Iterator

from heartbeat.core import limits
from heartbeat.core.errors import UsageError
from heartbeat.core.model.target import Target
from heartbeat.core.parsing.targets import distinct, parse_targets
from heartbeat.core.text import quote
from heartbeat.monitor.config.tree import Node, Place, nearest, parse_json, parse_yaml

_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")
_FLOW = re.compile(r"""null\Z|\{|\[\s*(?:[{"'\]]|\Z)""")
_BLOCK = re.compile(r"-(?:\s|--|\Z)|%YAML|[\w-]+:(?:\s+[^\s0-9]|\s*\Z)")
_PREAMBLE = re.compile(r"\A(?:\s|%YAML.*|---)*+")
_KEY = re.compile(r"""^(["']?)[\w-]+\1 ?:(?: |$)""", re.MULTILINE)
_LABELS = re.compile(r"""(?:^|["'{ ])labels["']?:""", re.MULTILINE)
_TWO_WORDS = re.compile(r"[^\s,:]\s+[^\s,:]")
_BRACKETS = re.compile(r"\[[^\[\]]*\]")
_KEYS = ("targets", "labels")
_SHAPE = 'write [{"targets": ["host:7411"], "labels": {"group": "train"}}]'


class EmptyListError(UsageError):
    """There is no text at all, which is what a file looks like just after `>` has opened it."""


def parse_list(text: str, origin: str, group: str = "") -> list[Target]:
    """The form is told from the text, since a name often does not say. `group` is the default label."""
    lines = [_COMMENT.sub("", line).strip() for line in text.split("\n")]
    content = "\n".join(lines).strip()
    if not content:
        raise EmptyListError(f"{origin} is empty; list a target, or write [] to watch none")
    if _FLOW.match(content):
        return parse_groups(_parse_flow(text, origin), origin, group)
    if _BLOCK.match(content):
        return parse_groups(parse_yaml(text, origin), origin, group)
    return distinct(_from_lines(lines, origin, group))


def is_target_list(text: str) -> bool:
    """Whether the text is meant as a list of targets rather than as a config, which is a mapping."""
    content = "\n".join(_COMMENT.sub("", line).rstrip() for line in text.split("\n"))
    content = _PREAMBLE.sub("", content, count=1)
    if content.startswith(("-", "[")):
        return True
    if content.startswith("{") or _KEY.search(content):
        # A rule for Alertmanager has labels too.
        return bool(_LABELS.search(content)) and not re.search(r"\balertmanager[\"']?\s*:\s", content)
    return True


def parse_groups(root: Node, origin: str, group: str) -> list[Target]:
    return distinct(_from_groups(root, Place(origin), group))


def check_group(name: str) -> str:
    name = name.strip()
    if len(name) > limits.NAME_LENGTH or not name.isprintable():
        raise UsageError(
            f"{quote(name)} is no name for a group; use up to {limits.NAME_LENGTH} printable characters"
        )
    return name


def _parse_flow(text: str, origin: str) -> Node:
    try:
        return parse_json(text, origin)
    except UsageError as error:
        # YAML reads what people take for JSON: comments, single quotes, a comma after the last item.
        try:
            return parse_yaml(text.expandtabs(1), origin)
        except UsageError:
            raise error from None


def _from_lines(lines: list[str], origin: str, group: str) -> Iterator[Target]:
    for number, line in enumerate(lines, 1):
        if len(line) > 1 and line[0] == line[-1] and line[0] in "\"'":
            line = line[1:-1]
        try:
            # Any word is a possible host, so a title or a second column would become targets unnoticed.
            if not line.startswith("unix:") and _TWO_WORDS.search(_BRACKETS.sub("0", line)):
                raise UsageError(
                    f"{quote(line)} is not one target; put one on each line, and # before a comment"
                )
            if line:
                yield from parse_targets(line, group)
        except UsageError as error:
            raise UsageError(f"{origin}:{number}: {error}") from None


def _from_groups(root: Node, place: Place, group: str) -> Iterator[Target]:
    if isinstance(root.value, dict):
        yield from _from_group(root, place, group)
    elif isinstance(root.value, list):
        for index, entry in enumerate(root.value):
            read = _from_group if isinstance(entry.value, dict) else _from_text
            yield from read(entry, place.item(index), group)
    elif root.value is not None or root.line:  # Go writes an empty list as JSON's null.
        raise place.error(root, f"this is not a list of targets; {_SHAPE}")


def _from_group(entry: Node, place: Place, group: str) -> Iterator[Target]:
    assert isinstance(entry.value, dict)
    # Prometheus reads JSON's keys in any case, so a Go program can get by with `Targets`.
    fields = {key.lower(): node for key, node in entry.value.items()}
    if len(fields) < len(entry.value):
        raise place.error(entry, "a key is given twice, in different case; keep one")
    for key, node in fields.items():
        if key not in _KEYS:
            mend = "put it under 'labels'" if key == "group" else nearest(key, _KEYS)
            raise place.error(node, f"unknown key {quote(key)}; {mend}")
    if "labels" in fields:
        group = _group_label(fields["labels"], place.key("labels")) or group
    targets = fields.get("targets")
    if targets is None:
        if fields and not entry.line:  # JSON may leave an empty list out. YAML may have been cut off.
            return
        raise place.error(entry, f"'targets' is missing; {_SHAPE}")
    if isinstance(targets.value, list):
        for index, node in enumerate(targets.value):
            yield from _from_text(node, place.key("targets").item(index), group)
    # Go writes an empty list as JSON's null. In YAML, which has lines, nothing after a key is a cut-off file.
    elif targets.value is not None or targets.line:
        yield from _from_text(targets, place.key("targets"), group)


def _group_label(labels: Node, place: Place) -> str:
    if labels.value is None:
        return ""
    if not isinstance(labels.value, dict):
        raise place.error(labels, "labels are names with values, as in {group: train}")
    label = labels.value.get("group", Node(None))
    if isinstance(label.value, list | dict):
        raise place.key("group").error(label, "a label's value must be text")
    try:
        return check_group(label.value or "")
    except UsageError as error:
        raise place.key("group").error(label, error) from None


def _from_text(node: Node, place: Place, group: str) -> list[Target]:
    if node.value is None:
        raise place.error(node, "a target is missing here; write HOST:PORT, or [] for an empty list")
    if not isinstance(node.value, str):
        raise place.error(node, 'a target must be text with no space after its colon, as in "host:7411"')
    try:
        return parse_targets(node.value, group)
    except UsageError as error:
        raise place.error(node, error) from None
