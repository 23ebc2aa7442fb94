"""The safeguards, the budget and the ids, on troubles that are written out. test_rules.py has all that takes time."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heartbeat.core.errors import UsageError
from heartbeat.core.fleet.incidents import TOGETHER
from heartbeat.core.model.report import Report
from heartbeat.core.model.states import Flag, State
from heartbeat.core.model.verdict import Member, Verdict
from heartbeat.core.model.view import Group, Worker
from heartbeat.core.policy.engine import Policy, PolicyState, Verb
from heartbeat.core.policy.rules import ActionSettings, Rule
from heartbeat.core.policy.trouble import FLEET, Trouble
from heartbeat.monitor.config.rules import read_rule
from heartbeat.monitor.config.typed import Reader
from heartbeat.monitor.discovery.documents import parse_json

HOOK = {"webhook": {"url": "http://127.0.0.1:1/hook"}}


def rules(*bodies, **rest):
    named = [{"name": f"r{index}", **body} for index, body in enumerate(bodies)]
    value, place = parse_json(json.dumps({"rules": named, **rest}), "actions")
    return Reader(Path(), {Rule: read_rule}).read(value, ActionSettings, place)


def worker(name, state="stalled", **fields):
    return Worker(name=name, group="g", state=State(state), **{"actionable": True} | fields)


def life(state, age=86400.0, state_age=0.0, agent="", incarnation="i", **fields):
    """As of the time 0 of its trouble."""
    report = Report(
        name="", incarnation=incarnation, state=State(state), age=age, state_age=state_age, **fields
    )
    verdict = Verdict(report.state)
    return Member(
        name="", agent=agent, host="", report=report, seen_at=0.0, verdict=verdict, since=-state_age
    )


def trouble(*workers, name="g", culprits=None, lockstep=True, state=None, missing=(), lives=None):
    """The workers have run for a day and have just failed, unless `lives` says otherwise."""
    lives = {w.name: life(w.state) for w in workers} | (lives or {})
    failing = [w for w in workers if w.failing]
    culprits = tuple(w.name for w in failing) if culprits is None else culprits
    state = State(state or (failing[0].state if failing else "healthy"))
    return Trouble(
        Group(name=name, state=state, culprits=culprits, lockstep=lockstep, missing=missing),
        workers,
        lambda: lives,
        now=0.0,
        found=lambda name: 0.0,
        episodes={},
    )


class Clock:
    def __init__(self, settings):
        self.now = 1000.0
        self.policy = Policy(settings, self.now)

    def run(self, seconds, *troubles, fleet=""):
        """The troubles begin with the call."""
        decisions = []
        troubles = (*troubles, trouble(name=FLEET, state="unreachable")) if fleet else troubles
        for second in range(int(seconds)):
            self.now += 1
            shown = {one.group.name: one._replace(now=float(second)) for one in troubles}
            for rule in self.policy.settings.rules:
                decisions += self.policy.decide(rule, shown, self.now)
        return decisions

    def restart(self):
        stored = msgspec.json.encode(self.policy.memory())
        self.policy = Policy(self.policy.settings, self.now, msgspec.json.decode(stored, type=PolicyState))


def verbs(decisions):
    return [decision.verb for decision in decisions]


def test_rules_choose_by_state_flag_and_group():
    clock = Clock(rules({"when": ["crashed", "plateau"], "groups": "train-*", **HOOK}))
    assert (
        clock.run(9, trouble(worker("a"), name="train-1"), trouble(worker("a", "crashed"), name="eval")) == []
    )
    assert clock.run(9, trouble(worker("a", "finished", flags=(Flag.PLATEAU,)), name="train-1")) == []
    (decision,) = clock.run(9, trouble(worker("a", "healthy", flags=(Flag.PLATEAU,)), name="train-2"))
    assert decision.group.name == "train-2"


def test_a_rule_with_confirmed_waits_for_each_worker_to_be():
    clock, seen = (
        Clock(rules({"confirmed": True, **HOOK})),
        trouble(worker("a", "crashed"), worker("b"), lockstep=False),
    )
    assert clock.run(600, seen) == []
    seen.group.confirmed = True
    for sure, told in ({"a"}, ["a"]), ({"a", "b"}, ["b"]):
        assert [[w.name for w in d.workers] for d in clock.run(600, seen._replace(confirmed=sure))] == [told]


def test_a_pool_that_is_confirmed_for_want_of_workers_matches_only_such_a_rule():
    clock, small = Clock(rules(HOOK, {"confirmed": True, **HOOK})), trouble(lockstep=False)
    small.group.confirmed = True
    assert [decision.rule.name for decision in clock.run(9, small)] == ["r1"]


def test_a_large_group_is_diagnosed_before_its_failure_is_told_of():
    ahead, diagnosed = (trouble(worker("a", "crashed"), state=state) for state in ("healthy", "crashed"))
    clock = Clock(rules(HOOK))
    assert [d.group.state for d in clock.run(9, ahead) + clock.run(1, diagnosed)] == [State.CRASHED]


def test_a_rank_that_never_joined_alerts():
    absent = trouble(state="stalled", culprits=("rank-3",), missing=("rank-3",))
    assert verbs(Clock(rules(HOOK)).run(9, absent)) == [Verb.FIRE]


def test_a_further_independent_worker_is_told_of_but_not_at_once():
    clock, first = Clock(rules(HOOK)), worker("a", "crashed")
    assert len(clock.run(1, trouble(first, lockstep=False))) == 1
    both = trouble(first, worker("b"), lockstep=False)
    assert clock.run(TOGETHER - 1, both) == []
    assert [[w.name for w in decision.workers] for decision in clock.run(600, both)] == [["b"]]


@pytest.mark.parametrize(
    ("target", "seen", "why"),
    [
        ("culprit", trouble(worker("a", actionable=False)), "learned deadline"),
        ("group", trouble(worker("a", actionable=False)), "learned deadline"),
        ("culprit", trouble(worker("a"), worker("b"), culprits=()), "single"),
        ("culprit", trouble(worker("a", "crashed")), "already ended"),
        ("group", trouble(worker("a", "unreachable")), "not heard"),
        ("group", trouble(worker("a"), worker("b", "healthy", flags=(Flag.HELD,))), "held"),
    ],
)
def test_an_unsafe_shutdown_is_held_back_and_says_so_once(target, seen, why):
    (decision,) = Clock(rules({"shutdown": target})).run(100, seen)
    assert decision.verb is Verb.HOLD_BACK
    assert why in decision.why


def test_a_tie_may_end_the_whole_group_and_a_restarted_job_is_a_new_case():
    clock = Clock(rules({"shutdown": "group"}))
    assert verbs(clock.run(30, trouble(worker("a"), worker("b"), culprits=()))) == [Verb.FIRE]
    assert clock.run(30, trouble(worker("a", "crashed"), worker("c", "crashed"))) == []
    assert verbs(clock.run(30, trouble(worker("a", restarts=1)))) == [Verb.FIRE]


def test_a_nan_ends_the_group_but_singles_out_only_its_origin():
    ranks = [worker(name, "healthy", flags=(Flag.NONFINITE,), actionable=False) for name in "ab"]
    clock = Clock(rules(*({"when": "nonfinite", "shutdown": target} for target in ("culprit", "group"))))
    one, whole, spared = clock.run(9, trouble(*ranks, culprits=("b",)))
    assert (one.verb, [w.name for w in one.workers], whole.verb) == (Verb.FIRE, ["b"], Verb.FIRE)
    assert (spared.verb, [w.name for w in spared.workers]) == (Verb.HOLD_BACK, ["a"])


def test_a_failure_is_no_reason_to_end_a_worker_that_began_after_it():
    lives = {
        "a": life("crashed", state_age=3),
        "peer": life("waiting", agent="old"),
        "replacement": life("healthy", age=2, agent="new"),
        "its launcher": life("healthy", agent="new", launcher=True),
    }
    (decision,) = Clock(rules({"shutdown": "group"})).run(9, trouble(worker("a", "crashed"), lives=lives))
    assert (decision.verb, list(decision.targets)) == (Verb.FIRE, ["peer", "a"])
    lives = {"a": life("stalled", state_age=600), "replacement": life("healthy", age=500)}
    (decision,) = Clock(rules({"shutdown": "group"})).run(9, trouble(worker("a"), lives=lives))
    assert list(decision.targets) == ["a"]


@pytest.mark.parametrize(
    ("action", "other", "verb"),
    [
        ({"shutdown": "group"}, life("healthy", age=100), Verb.HOLD_BACK),
        ({"shutdown": "group"}, life("healthy"), Verb.HOLD_BACK),
        ({"shutdown": "group"}, life("waiting"), Verb.FIRE),
        ({"command": ["scancel"]}, life("healthy", age=100), Verb.HOLD_BACK),
        ({"command": ["requeue"]}, life("healthy"), Verb.FIRE),
        (HOOK, life("healthy", age=100), Verb.FIRE),
    ],
)
def test_a_monitor_that_finds_an_old_crash_leaves_working_workers_alone(action, other, verb):
    found = trouble(worker("a", "crashed"), lives={"a": life("crashed", state_age=600), "b": other})
    assert verbs(Clock(rules(action)).run(60, found)) == [verb]


def test_the_next_job_under_the_same_name_has_failures_of_its_own():
    clock, first = Clock(rules({"shutdown": "group"}, HOOK)), worker("a", "crashed")
    assert verbs(clock.run(100, trouble(first))) == [Verb.FIRE] * 2
    second = trouble(first, worker("b", "crashed"), lives={"b": life("crashed", age=50)})
    assert [(d.verb, [w.name for w in d.workers]) for d in clock.run(100, second)] == [(Verb.FIRE, ["b"])] * 2


@pytest.mark.parametrize("action", [{"shutdown": "culprit"}, {"command": ["restart"]}])
def test_the_budget_counts_independent_workers_one_by_one_and_a_job_once(action):
    failed = [worker(f"w{n}", "unhealthy", since=100.0 - n) for n in range(8)]
    fired, held = Clock(rules(action, budget=2)).run(600, trouble(*failed, lockstep=False))
    assert (fired.verb, [w.name for w in fired.workers]) == (Verb.FIRE, ["w7", "w6"])
    assert (held.verb, len(held.workers), held.why) == (Verb.HOLD_BACK, 6, "the budget of 2 in 1 h is spent")
    (fired,) = Clock(rules(action, budget=2)).run(600, trouble(*failed))
    assert (fired.verb, len(fired.workers)) == (Verb.FIRE, 8)


def test_a_pool_larger_than_the_budget_is_not_shut_down():
    pool = trouble(worker("a"), lockstep=False, lives={name: life("healthy") for name in "bc"})
    (held,) = Clock(rules({"shutdown": "group"}, budget=2)).run(9, pool)
    assert "would end 3 independent workers" in held.why
    clock = Clock(rules({"shutdown": "group"}, budget=3))
    assert [list(decision.targets) for decision in clock.run(9, pool)] == [["a", "b", "c"]]
    assert "is spent" in clock.run(9, trouble(worker("a"), name="other"))[0].why


def test_two_monitors_derive_one_id_for_a_firing_and_another_for_the_next_failure():
    def id_of(onset, skew=0.0, incarnation="i", name="r0"):
        clock = Clock(rules({"name": name, **HOOK}))
        clock.now += skew
        lives = {"a": life("stalled", age=onset + skew, state_age=skew, incarnation=incarnation)}
        return clock.run(1, trouble(worker("a", since=clock.now), lives=lives))[0].id

    assert id_of(42.0) == id_of(42.0 + 1e-9, skew=3333.3)
    assert len({id_of(42.0), id_of(50.0), id_of(42.0, incarnation="j"), id_of(42.0, name="other")}) == 4


def test_the_budget_outlives_a_restart_spares_alerts_and_comes_back():
    clock = Clock(rules({"command": ["true"]}, HOOK, budget=1, **{"budget-window": "10m"}))
    first, second = trouble(worker("a"), name="one"), trouble(worker("a"), name="two")
    assert verbs(clock.run(5, first)) == [Verb.FIRE, Verb.FIRE]
    clock.restart()
    assert verbs(clock.run(590, first, second)) == [Verb.HOLD_BACK, Verb.FIRE]
    assert [(d.verb, d.group.name) for d in clock.run(10, first, second)] == [(Verb.FIRE, "two")]


def test_an_alert_is_resolved_when_its_rule_is_removed():
    clock = Clock(rules(HOOK))
    clock.run(1, trouble(worker("a")))
    assert clock.policy.configure(rules({"for": "1s", **HOOK})) == []
    assert verbs(clock.policy.configure(rules())) == [Verb.RESOLVE]


_workers = st.builds(
    worker,
    st.sampled_from("abc"),
    st.sampled_from([State.STALLED, State.STALLED, State.CRASHED, State.WAITING, State.UNREACHABLE]),
    actionable=st.booleans(),
    restarts=st.integers(0, 2),
    flags=st.sampled_from([(), (), (Flag.HELD,), (Flag.NONFINITE,)]),
)
_troubles = st.builds(
    lambda workers, **rest: trouble(*workers, **rest),
    st.lists(_workers, max_size=3, unique_by=lambda w: w.name),
    name=st.sampled_from("xyz"),
    culprits=st.sampled_from([None, ()]),
    lockstep=st.booleans(),
)
_moments = st.tuples(
    st.integers(1, 12),
    st.lists(_troubles, max_size=3, unique_by=lambda t: t.group.name),
    st.sampled_from(["", "", "", "fleet", "restart"]),
)


def living(decision):
    return sum(w.state not in (State.CRASHED, State.UNREACHABLE) for w in decision.workers)


@settings(max_examples=100)
@given(st.integers(0, 3), st.lists(_moments, min_size=3, max_size=12))
def test_actions_never_exceed_the_budget_or_pass_a_safeguard(budget, moments):
    bodies = [
        {"shutdown": "culprit", "when": ["failing", "nonfinite"]},
        {"shutdown": "group"},
        {"command": ["x"]},
    ]
    clock, times = Clock(rules(*bodies, budget=budget, **{"budget-window": 30})), []
    for seconds, troubles, mishap in moments:
        if mishap == "restart":
            clock.restart()
        for _ in range(seconds):
            for decision in clock.run(1, *troubles, fleet="lost" if mishap == "fleet" else ""):
                if decision.verb is not Verb.FIRE:
                    continue
                times += [clock.now] * (1 if decision.group.lockstep else max(1, living(decision)))
                assert mishap != "fleet"
                assert sum(clock.now - time < 30 for time in times) <= budget
                for one in decision.workers:
                    assert one.state is not State.WAITING
                    assert Flag.HELD not in one.flags
                    if decision.rule.ends:
                        assert one.actionable or Flag.NONFINITE in one.flags
                    if decision.rule.ends == "culprit":
                        assert one.name in decision.group.culprits


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "exactly one of"),
        ({"shutdown": "group", **HOOK}, "exactly one of"),
        ({"when": "staled", **HOOK}, "did you mean 'stalled'"),
        ({"when": "waiting", **HOOK}, "nothing to act on"),
        ({"when": [], **HOOK}, "nothing to act on"),
        ({"when": "straggler", "shutdown": "culprit"}, "only reports"),
        ({"when": "plateau", "confirmed": True, **HOOK}, "only a state"),
        ({"alertmanager": {"url": []}}, "1 to 16"),
        ({"alertmanager": {"url": ["http://a", "hunter2"]}}, "url must look like"),
        ({"for": "soon", **HOOK}, "not a duration"),
        ({"for": -1, **HOOK}, "not a duration"),
        ({"grace": 5, **HOOK}, "belong to a rule with shutdown"),
        ({"shutdown": "group", "exit-code": 256}, "0 to 255"),
        ({"command": []}, "a program and its arguments"),
        ({"webhook": {"url": "ftp://user:hunter2@host"}}, "url must look like"),
        ({"webhook": {"url": "http://host:hunter2/"}}, "url must look like"),
        ({"webhook": {"url": "http://host", "headers": {"Key": "hunter2\n"}}}, "one line"),
        ({"alertmanager": {"url": "http://host", "labels": {"group": "x"}}}, "sets the label"),
    ],
)
def test_a_bad_rule_names_its_fault_and_no_secret(body, message):
    with pytest.raises(UsageError, match=message) as caught:
        rules(body)
    assert "hunter2" not in str(caught.value)
