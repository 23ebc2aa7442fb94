"""The id of a firing. Monitors that watch the same agents with the same rule derive the same one, unasked.

So it is made of what the agent reports, and not of the monitor's clock: which incarnation failed first, and at
what age. Where the agent has no such time (an outage, a flag, a plain health server) the Unix time stands in for
it, rounded down so far that two monitors seldom differ.
"""

import hashlib
import json

from heartbeat.core.model.view import Worker
from heartbeat.core.policy.rules import Rule
from heartbeat.core.policy.trouble import Trouble

PERIOD = 300


def firing_id(rule: Rule, trouble: Trouble, first: Worker | None, seen_at: float) -> str:
    """`first` is the worker that stands for the firing, and `seen_at` is when the rule first saw the trouble."""
    group = trouble.group
    if first is None:
        return digest(rule.name, group.name, (group.since or seen_at) // PERIOD)
    report = trouble.members()[first.name].report
    if first.state not in rule.states:
        when: object = sorted(rule.flags.intersection(first.flags)), seen_at // PERIOD
    elif first.state is report.state and report.age > 0:  # The report on a plain health server has no age.
        when = round(report.age - report.state_age, 1)
    else:
        when = first.since // PERIOD
    return digest(rule.name, group.name, report.incarnation, first.state in rule.states and first.state, when)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
