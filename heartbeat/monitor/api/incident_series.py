"""One series for each incident of a failing group. Its labels give an alert its sentence, hosts and link."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from heartbeat.core.errors import NotFoundError
from heartbeat.core.model.incident import Incident
from heartbeat.core.model.view import Worker
from heartbeat.core.text import fold, public
from heartbeat.monitor.incidents.keeper import Incidents
from heartbeat.monitor.snapshot import Snapshot

MOST = 1000
_KEPT_AT_LEAST = 10.0


class Sentences:
    """What to say of each incident now. Its own summary is from when it was found, and a page comes minutes later.

    Every new sentence is a new series. So one is kept until the trouble has lasted a quarter longer, or has changed.
    """

    def __init__(self) -> None:
        # By id: about what, until when, and the sentence.
        self._said: dict[str, tuple[object, float, str]] = {}

    def about(self, incident: Incident, subject: object, latest: str, now: float) -> str:
        """`subject` is all that the sentence tells but for the time."""
        before, until, sentence = self._said.pop(incident.id, (None, now, ""))
        if before != subject or now >= until:
            until, sentence = now + max((now - (incident.began or incident.time)) / 4, _KEPT_AT_LEAST), latest
        self._said[incident.id] = subject, until, sentence
        if len(self._said) > 2 * MOST:
            del self._said[next(iter(self._said))]
        return sentence


@dataclass
class IncidentSeries(Collector):
    incidents: Incidents
    snapshot: Snapshot
    # For those who may read the status. Whoever reads, a label has no private part.
    sentences: Sentences | None

    def collect(self) -> Iterator[Metric]:
        incidents, snapshot = self.incidents, self.snapshot
        family = GaugeMetricFamily(
            "heartbeat_incident_info",
            "Always 1; one series for each incident that goes on.",
            labels=["group", "worker", "confirmed", "hosts", "link", "summary"],
        )
        for group in snapshot.groups:
            current = incidents.current(group) if group.failing and len(family.samples) < MOST else []
            for incident in current:
                # Independent workers have incidents of their own, each under the name of its first culprit.
                worker = "" if group.lockstep or not incident.culprits else incident.culprits[0]
                sure = snapshot.confirmed.get(group.name, frozenset())
                confirmed = not sure.isdisjoint(incident.culprits) if worker else group.confirmed
                culprits = []
                for name in incident.culprits:
                    with contextlib.suppress(NotFoundError):
                        culprits.append(snapshot.worker(group.name, name))
                labels = [
                    group.name,
                    worker,
                    str(confirmed).lower(),
                    fold(one.host for one in culprits),
                    incidents.link_to(incident),
                ]
                own = (_in_own_words(one) for one in culprits if one.failing)
                latest = group.summary if len(current) == 1 else next(own, incident.summary)
                subject = confirmed, group.state, [(one.name, one.state, one.location) for one in culprits]
                said = self.sentences.about(incident, subject, latest, time.time()) if self.sentences else ""
                family.add_metric([*labels, public(said)], 1)
        yield family


def _in_own_words(worker: Worker) -> str:
    """For one of several incidents of a pool, whose summary tells of them all."""
    line = f" at {worker.location}" if worker.location and worker.location not in worker.reason else ""
    return f"{worker.name} on {worker.host} is {worker.state}{line}: {worker.reason}"
