"""An episode is one trouble, from its first sign to its end.

A diagnosis says how things stand at one moment, and has no memory. The episode holds all that takes time: whether
the trouble keeps coming back, whether it is confirmed, which incident tells of it, when work stood still, and how
long a rule's firing lasts. It is stored, and it ends on evidence that its workers have recovered or were replaced.
It never ends because we restarted or lost sight of them.

A job of ranks has one episode, since its ranks fail together. Each independent worker has its own.
"""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from heartbeat.core.diagnosis import summary
from heartbeat.core.diagnosis.deaths import raised_by_itself
from heartbeat.core.diagnosis.lockstep import AT_REST
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.states import ENDED, FAILING, Flag, State
from heartbeat.core.model.verdict import Finding, Member, Verdict

# So many failures within this time are flapping. The flag stays until there has been no new one for RELAPSE.
_FLAPS, _FLAPS_WITHIN = 5, 120.0
RELAPSE = 60.0  # The same failure again, so soon after a recovery, is the same trouble.
_CRASH_LOOP = 3  # So many deaths of a service's worker in one episode are flapping too, however far apart.
_WELL_APART = 20.0  # Deaths that are closer together may be one hiccup.
_PROOF = 10.0  # How long a flapping worker must stay well.
SETTLED = 5.0  # A change that has lasted less may be undone, so no alert is resolved for it yet.
_RECENT_RESTART = 600.0
_RECOVERED = frozenset({State.STARTING, State.HEALTHY, State.IDLE, State.SUSPECT})


class Spell(Struct):
    """One unbroken stretch of an episode."""

    state: State  # In which it was found.
    began: float  # When the work stopped, which for a stall is the last progress.
    found: float
    ended: float | None = None


class Episode(Struct, kw_only=True):
    spells: list[Spell]  # The first, and the latest few.
    state: State  # The latest. Losing sight of a trouble does not change it.
    changed_at: float = 0.0  # When it went from one state to another, if it has.
    culprits: tuple[str, ...] = ()
    sentence: str = ""  # What the finding said of a job's culprits, or how a service's worker last died.
    stopped_at: float = 0.0  # Of a job: when the last of its culprits, or else of its ranks, stopped.
    confirmed_by: State | None = None  # The state in which it was confirmed, if it is.
    confirmed_at: float = 0.0
    flaps_until: float = 0.0
    of_service: bool = False  # Its worker is a framework's, or has had tasks that hang or fail.
    deaths: int = 0  # Of a service's worker.
    pool_loops: bool = False  # It has died again, and so have most of its pool. That needs no third death.
    # If the monitor has been down since its latest spell: only from then on is it known to have been well.
    unseen_until: float = 0.0
    # Its latest spell was found then, or the first of a row of like ones that flap.
    unbroken_since: float = 0.0
    # Of a flag: since when each worker has had it. It is not stored.
    carriers: dict[str, float] | None = None
    incident: str = ""  # The id. Independent workers that fail together share one.
    opened: float = 0.0  # When that incident was found.
    summary: str = ""  # For the incident.

    @property
    def ended(self) -> float | None:
        """When its latest spell did."""
        return self.spells[-1].ended

    @property
    def is_crash_loop(self) -> bool:
        return self.deaths >= _CRASH_LOOP or self.pool_loops

    def well_for(self, now: float) -> float:
        """How long it is known to have been well since its latest spell."""
        return 0.0 if self.ended is None else now - max(self.ended, self.unseen_until or self.ended)

    def lose_sight(self, since: float, now: float) -> None:
        """The monitor was down. The trouble may have come and gone again meanwhile, so that proves no recovery."""
        if self.well_for(since) < RELAPSE and now - since < _RECENT_RESTART:
            flapped = since < self.flaps_until and self.is_open(since)
            self.unseen_until, self.flaps_until = now, now + RELAPSE if flapped else 0.0

    def regain_sight(self, well_since: float) -> None:
        """An agent vouches for the time since then, whether or not the monitor was down."""
        if self.unseen_until:
            self.unseen_until = min(self.unseen_until, well_since)
            self.flaps_until = self.flaps_until and min(self.flaps_until, well_since + RELAPSE)

    def has_died_again(self, now: float) -> bool:
        """Whether its worker has lately died once more, well after its first death."""
        is_apart = (self.ended or now) - (self.spells[0].ended or now) >= _WELL_APART
        return self.deaths > 1 and is_apart and self.well_for(now) < RELAPSE

    def is_open(self, now: float) -> bool:
        """A flapping worker is only between two failures, until it has stayed well for longer than it used to."""
        if self.ended is None or now >= self.flaps_until:
            return self.ended is None
        if self.is_crash_loop:
            return True  # It is well only until the next request that kills it, whenever that comes.
        lulls = (after.found - (before.ended or 0.0) for before, after in pairwise(self.spells[-_FLAPS:]))
        return self.well_for(now) < max(_PROOF, 1.5 * max(lulls))

    def lasts(self, now: float) -> bool:
        """Whether an alert for it stays up: while it is open, and until its recovery has settled."""
        return self.is_open(now) or self.well_for(now) < SETTLED

    def takes(self, state: State, culprits: Sequence[str], now: float) -> bool:
        """Whether a failure that is seen now belongs to this trouble."""
        if self.is_open(now):
            return True
        if self.deaths and self.well_for(now) < RELAPSE:
            return True  # The successor of a worker that was ended for a hang may be seen to hang before it dies.
        alike = state in (self.state, self.spells[0].state) and set(self.culprits).issuperset(culprits)
        return alike and bool(culprits) == bool(self.culprits) and self.well_for(now) < RELAPSE

    def fail(self, state: State, began: float, now: float) -> None:
        if self.ended is not None:
            self.confirmed_by = self.confirmed_by if self.is_open(now) else None
            if not self.is_open(now) or state is not self.spells[-1].state:
                self.unbroken_since = now
            self.spells.append(Spell(state, began, now))
            del self.spells[1:-_FLAPS]
            often = len(self.spells) >= _FLAPS and now - self.spells[-_FLAPS].found <= _FLAPS_WITHIN
            if often or now < self.flaps_until:
                self.flaps_until = now + RELAPSE
            self.state, self.unseen_until = state, 0.0
        elif state not in (self.state, State.UNREACHABLE):
            self.state, self.changed_at = state, now

    def recover(self, now: float, *, for_good: bool = False) -> None:
        """`for_good`: it has finished, is held or is no longer listed, so it is not expected to fail again."""
        if self.ended is None:
            self.spells[-1].ended = now
            self.flaps_until = now + RELAPSE if self.is_crash_loop else self.flaps_until
        if for_good:
            self.flaps_until, self.sentence = 0.0, ""

    def confirm(self, state: State, sure: bool, now: float) -> None:
        """It stays confirmed while it lasts, unless all that confirmed it was an agent that is now heard again."""
        if self.confirmed_by is State.UNREACHABLE and state is not State.UNREACHABLE and self.ended is None:
            self.confirmed_by = None
        if sure and self.confirmed_by is None:
            self.confirmed_by, self.confirmed_at = state, now

    def steady(self, verdict: Verdict, shown: State | None, now: float) -> Verdict:
        """What to show for one of its culprits. A failure is never delayed, only the recovery of one that flaps."""
        if now >= self.flaps_until:
            return verdict
        flags = (*verdict.flags, Flag.FLAPPING)
        unproven = verdict.state in _RECOVERED and self.well_for(now) < _PROOF
        if shown in FAILING - ENDED and shown and unproven:
            return Verdict(
                shown, f"flapping; {verdict.state} now, and must stay well for {_PROOF:g} s", flags=flags
            )
        return replace(verdict, flags=flags)

    def is_outlived_by(self, ranks: Sequence[Member]) -> bool:
        """Whether the whole job has started again since, as it may while we do not look."""
        return all(rank.began_at() > self.spells[-1].found for rank in ranks)

    def revise(self, finding: Finding, ranks: Sequence[Member], now: float) -> Finding:
        """For a job: the latest finding, with what is known of this trouble and can no longer be seen."""
        goes_on = self.ended is None and not self.is_outlived_by(ranks)
        if goes_on and not any(rank.held for rank in finding.awaited):
            if finding.state is State.CRASHED:
                return self._after_deaths(finding, ranks, now)
            # A rank that has died where we do not look is not seen to start again either.
            if self.state is not State.CRASHED or (self.culprits and not self._blamed(ranks)):
                return self._among_the_living(finding, ranks, now)
        began = ranks[0].began_at()
        since = max(self.spells[-1].began, now - _RECENT_RESTART)
        restarted = self.state is State.CRASHED and since < began <= (self.ended or now)
        if restarted and self.sentence and not finding.state:
            return replace(finding, sentence=f"restarted after {self.sentence}")
        return finding

    def _among_the_living(self, finding: Finding, ranks: Sequence[Member], now: float) -> Finding:
        """A culprit stays one until it moves, or until a finding with more evidence shows that it only waits."""
        blamed, named = self._blamed(ranks), {rank.name for rank in finding.culprits}
        overturns = named or (finding.state and not finding.partial)
        still = [
            rank
            for rank in blamed
            if self._has_not_moved(rank)
            and rank.report.state not in ENDED
            and (rank.unheard or State.STALLED in (rank.verdict.state, rank.report.state))
            and not (rank.name in named or (overturns and rank.stance.may_wait))
        ]
        kept = replace(finding, state=finding.state if named else self.state, reprieve="", unseen=())
        if still:
            culprits = (*finding.culprits, *still)
            in_a_circle = not named and any(rank.stance.call for rank in still)
            sentence = self.sentence if in_a_circle else summary.failures(culprits, now)
            return replace(kept, sentence=sentence, culprits=culprits, awaited=())
        # A culprit that has finished or is out of view is never seen to move, so the trouble lasts until a peer does.
        knows_less = not finding.state or (
            self.culprits and finding.partial and not (named or finding.absent)
        )
        living = [rank for rank in ranks if rank.report.state not in ENDED]
        culprits_are_gone = all(rank.report.state in ENDED for rank in blamed)
        if knows_less and culprits_are_gone and living and all(map(self._has_not_moved, living)):
            return self._as_before(replace(kept, awaited=() if self.culprits else kept.awaited), blamed)
        return finding

    def _after_deaths(self, finding: Finding, ranks: Sequence[Member], now: float) -> Finding:
        """The first failure stands while the launcher ends the other ranks, and while it starts them anew."""
        blamed = [rank for rank in self._blamed(ranks) if rank.began_at() < self.spells[-1].found + AT_REST]
        unlisted = len(self._blamed(ranks)) < len(self.culprits)
        stands = not self.culprits or unlisted or any(map(self._has_not_moved, blamed))
        came_first = self.spells[-1].state is not State.CRASHED and stands
        if not came_first and not (finding.partial and not finding.culprits and self.state is State.CRASHED):
            return finding
        alive = all(rank.report.state not in ENDED and not rank.stance.call for rank in blamed)
        finding = self._as_before(finding, blamed)
        # A rank that has since died of its own exception was only slow to exit, and its crash says more.
        afresh = blamed and (alive or all(map(raised_by_itself, blamed)))
        return replace(finding, sentence=summary.failures(blamed, now)) if afresh else finding

    def _as_before(self, finding: Finding, listed: Sequence[Member]) -> Finding:
        """The finding with this episode's sentence and culprits, of which only some may still be `listed`."""
        absent = tuple(set(self.culprits) - {rank.name for rank in listed})
        return replace(finding, sentence=self.sentence, culprits=tuple(listed), absent=absent)

    def _blamed(self, ranks: Sequence[Member]) -> list[Member]:
        names = set(self.culprits)
        return [rank for rank in ranks if rank.name in names]

    def _has_not_moved(self, rank: Member) -> bool:
        """Since the trouble was found, or its latest culprit stopped, as far as we know."""
        since = max(self.spells[-1].found, self.stopped_at + AT_REST)
        stands = rank.stance.since is not None and rank.stance.doing is not Doing.WORKING
        return not rank.held and (rank.unheard or (stands and rank.stopped_at() <= since))
