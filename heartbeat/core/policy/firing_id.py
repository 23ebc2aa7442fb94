"""The id of a firing. Monitors that watch the same agents with the same rule derive the same one, unasked.

So it is made of what the agent reports, and not of the monitor's clock: which incarnation failed first, and at
what age. Where the agent has no such time (an outage, a flag, a plain health server) the Unix time stands in for
it, rounded down so far that two monitors seldom differ.
"""

import hashlib
import json
import math
from collections.abc import Sequence

from heartbeat.core.model.states import OUT_OF_TOUCH
from heartbeat.core.model.view import Worker
from heartbeat.core.policy.rules import Rule
from heartbeat.core.policy.trouble import Trouble
from heartbeat.core.text import natural

PERIOD = 300


def firing_id(rule: Rule, trouble: Trouble, workers: Sequence[Worker], seen_at: float) -> str:
    """`seen_at` is when the rule first saw the trouble."""
    group = trouble.group
    if not workers:
        return digest(rule.name, group.name, (group.since or seen_at) // PERIOD)
    first = leading(trouble, workers)
    life = trouble.lives()[first.name]
    if first.state not in rule.states:
        when: object = sorted(rule.flags.intersection(first.flags)), seen_at // PERIOD
    elif life.onset is None:
        when = first.since // PERIOD
    else:
        when = round(life.onset, 1)
    return digest(rule.name, group.name, life.incarnation, first.state in rule.states and first.state, when)


def leading(trouble: Trouble, workers: Sequence[Worker]) -> Worker:
    """The worker that stands for a firing. Ranks fail together, so among them the time decides nothing."""
    culprits = set(trouble.group.culprits)
    if trouble.group.lockstep:
        return min(workers, key=lambda worker: (worker.name not in culprits, natural(worker.name)))
    # When an outage began depends on when each monitor happened to ping.
    return min(workers, key=lambda w: (math.inf if w.state in OUT_OF_TOUCH else round(w.since, 3), w.name))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
