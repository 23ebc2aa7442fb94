"""Incident folders on disk. Every call blocks.

A folder holds `incident.json` (the format's version and the verdict), `evidence.json` (workers, stacks, events
and waits) and `report.txt`, which is for people and is never read back. The sentences are stored plain. Under
`marked`, each JSON file repeats those that have private parts, with their marks (core/text.py).
"""

import contextlib
import dataclasses
import json
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from heartbeat.core.errors import NotFoundError, UsageError
from heartbeat.core.model.incident import EVIDENCE, Incident
from heartbeat.core.model.view import json_safe
from heartbeat.core.privacy import concealed, with_sentences
from heartbeat.core.text import quote, revealed
from heartbeat.monitor.history.report import report
from heartbeat.system.files import write_atomically

VERSION = 1
COUNT = 200
SIZE = 256 * 1024 * 1024
EVIDENCE_BYTES = 3 * 1024 * 1024

_ID = re.compile(r"[0-9]{8}T[0-9]{6}Z-[A-Za-z0-9_-]{1,40}-[0-9a-f]{8}")
_DRAFT = ".draft-"


def headline(incident: Incident) -> Incident:
    return dataclasses.replace(incident, workers=(), stacks=(), events=(), waits=())


def with_evidence(incident: Incident, source: Incident) -> Incident:
    return dataclasses.replace(incident, **{name: getattr(source, name) for name in EVIDENCE})


class Archive:
    def __init__(self, folder: Path, *, count: int = COUNT, size: int = SIZE) -> None:
        self._folder = folder.absolute()
        self._count, self._size = count, size

    def save(self, incident: Incident) -> Path:
        """A new folder appears whole or not at all. In one that exists, each file is replaced whole."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        place = self._folder / incident.id
        files = _files(incident)
        if place.is_dir():
            for name, content in files.items():
                write_atomically(place / name, content)
            return place
        draft = self._folder / f"{_DRAFT}{incident.id}"
        try:
            draft.mkdir(mode=0o700)
            for name, content in files.items():
                write_atomically(draft / name, content)
            return draft.rename(place)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def save_headline(self, incident: Incident) -> None:
        """Replace the verdict of an incident, unless it has been pruned."""
        if (place := self._folder / incident.id).is_dir():
            write_atomically(place / "incident.json", _files(headline(incident))["incident.json"])

    def headlines(self) -> list[Incident]:
        """Oldest first. A folder that is damaged or too new is passed over, and so is never pruned."""
        found = []
        for place in self._folder.glob("*-*"):
            with contextlib.suppress(NotFoundError, UsageError):
                found.append(self.load(place.name, evidence=False))
        return sorted(found, key=lambda incident: incident.time)

    def load(self, id: str, *, evidence: bool = True) -> Incident:
        place = self._folder / id
        if not _ID.fullmatch(id) or not place.is_dir():
            raise NotFoundError(f"there is no incident {quote(id)}; `heartbeat incidents` lists them")
        try:
            fields = _read(place / "incident.json")
            if fields["version"] > VERSION:
                raise ValueError(
                    f"it has format {fields['version']}, and this Heartbeat reads up to {VERSION}"
                )
            if evidence:
                fields |= _read(place / "evidence.json")
            return msgspec.convert(fields | {"id": id, "folder": str(place)}, Incident, strict=False)
        except (OSError, ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise UsageError(f"{place} cannot be read ({error}); try its report.txt") from None

    def prune(self) -> None:
        """The group with the most incidents loses its oldest, so that a crash loop erases no other's."""
        for draft in self._folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)
        kept = self.headlines()
        sizes = {one.id: sum(file.stat().st_size for file in Path(one.folder).iterdir()) for one in kept}
        while len(kept) > 1 and (len(kept) > self._count or sum(sizes.values()) > self._size):
            counts = Counter(incident.group for incident in kept)
            victim = max(kept[:-1], key=lambda incident: counts[incident.group])
            kept.remove(victim)
            del sizes[victim.id]
            shutil.rmtree(Path(victim.folder).rename(self._folder / f"{_DRAFT}{victim.id}"))


def _files(incident: Incident) -> dict[str, bytes]:
    fields = json_safe(msgspec.to_builtins(incident, enc_hook=dict))
    del fields["folder"]
    evidence = {name: fields.pop(name) for name in EVIDENCE}
    room, fitting = EVIDENCE_BYTES, 0
    for stacks in evidence["stacks"]:
        if (room := room - len(json.dumps(stacks))) < 0 and fitting:
            break
        fitting += 1
    del evidence["stacks"][fitting:]
    text = revealed(report(dataclasses.replace(incident, stacks=incident.stacks[:fitting])))
    return {
        "evidence.json": json.dumps(_unmarked(evidence)).encode() + b"\n",
        "report.txt": text.encode(errors="replace"),
        "incident.json": json.dumps({"version": VERSION, **_unmarked(fields)}, indent=2).encode() + b"\n",
    }


def _unmarked(fields: dict[str, Any]) -> dict[str, Any]:
    marked = set()

    def unmark(sentence: str) -> str:
        if (plain := revealed(sentence)) != sentence:
            marked.add(sentence)
        return plain

    plain = with_sentences(fields, unmark)
    for worker in plain.get("workers", ()):
        worker["attributes"] = {name: revealed(text) for name, text in worker["attributes"].items()}
    return {**plain, "marked": sorted(marked)}


def _read(path: Path) -> dict[str, Any]:
    fields = dict(json.loads(path.read_bytes()))
    if "marked" not in fields:  # An earlier release wrote it, so any of its sentences may quote the job.
        return dict(with_sentences(fields, concealed))
    marked = {revealed(sentence): sentence for sentence in map(str, fields.pop("marked"))}
    return dict(with_sentences(fields, lambda sentence: marked.get(sentence, sentence)))
