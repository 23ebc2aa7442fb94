"""Runs each file of tests/scenarios on simulated time, through the real judges and the real diagnoser.

One directive a line, with times in seconds:

    job ranks=4 style=attach ...      fields of benchmarks.accuracy.simulated_job.Job
    cluster hosts=2 ...               fields of benchmarks.accuracy.simulated_cluster.Cluster, or of JudgeSettings
    fault hang rank=2 at=10 ...       fields of Fault
    silent 1 10 inf                   the agent of host 1 does not run from 10 on
    hold rank-2 10 40
    restart 30                        the launcher starts every rank anew
    at 25 CLAIM                       the claim holds at that time...
    during 0 60 CLAIM                 ...or throughout

A claim is `WORKERS is STATE|STATE`, `WORKERS waits-for NAMES`, `WORKERS flags FLAGS`, `group is STATE|STATE`,
`culprits NAMES` or `summary REGEX`. Lists have commas; `-` is the empty one, and `all` is every worker.
"""

import re
from dataclasses import fields, replace
from pathlib import Path
from random import Random

import pytest

from benchmarks.accuracy.simulated_cluster import Cluster, watch
from benchmarks.accuracy.simulated_job import Fault, Job, run_job
from heartbeat.core.progress.judge import JudgeSettings

SCENARIOS = sorted((Path(__file__).parents[1] / "scenarios").glob("*.txt"))
WORDS = {"yes": True, "no": False, "none": None}


def value(text):
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return WORDS.get(text, text)


def options(words):
    return {name: value(text) for name, text in (word.split("=") for word in words)}


def names(text):
    return () if text == "-" else tuple(text.split(","))


def parse(path):
    job, cluster, restart, claims = Job(), Cluster(), None, []
    for line in path.read_text().splitlines():
        match line.partition("#")[0].split():
            case []:
                pass
            case ["job", *words]:
                job = Job(**options(words))
            case ["cluster", *words]:
                given = options(words)
                judging = {f.name: given.pop(f.name) for f in fields(JudgeSettings) if f.name in given}
                cluster = Cluster(**given, settings=JudgeSettings(**judging))
            case ["fault", kind, *words]:
                job.faults.append(Fault(kind, **options(words)))
            case ["silent", host, start, end]:
                cluster.silent[int(host)] = (float(start), float(end))
            case ["hold", name, start, end]:
                cluster.holds[name] = (float(start), float(end))
            case ["restart", at]:
                restart = float(at)
            case ["at", at, *claim]:
                claims.append((float(at), float(at), claim))
            case ["during", start, end, *claim]:
                claims.append((float(start), float(end), claim))
            case _:
                raise ValueError(f"{path.name}: cannot read {line!r}")
    return job, cluster, restart, claims


def holds(claim, look):
    def verdicts(who):
        return look.verdicts.values() if who == "all" else [look.verdicts[name] for name in names(who)]

    match claim:
        case ["summary", *words]:
            return re.fullmatch(" ".join(words), look.group.summary)
        case ["culprits", who]:
            return look.group.culprits == names(who)
        case ["group", "is", states]:
            return look.group.state in states.split("|")
        case [who, "is", states]:
            return all(verdict.state in states.split("|") for verdict in verdicts(who))
        case [who, "waits-for", whom]:
            return all((v.state, v.waiting_for) == ("waiting", names(whom)) for v in verdicts(who))
        case [who, "flags", flags]:
            return all(verdict.flags == names(flags) for verdict in verdicts(who))
    raise ValueError(f"cannot read the claim {claim}")


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    for seed in range(3):  # The seed moves the ticks and pings of the agents against each other.
        job, cluster, restart, claims = parse(path)
        random, until = Random(seed), max(end for _, end, _ in claims)
        ranks = run_job(job, random, until)
        if restart:
            ranks += run_job(replace(job, faults=[]), random, until, start=restart)
        looks = list(watch(cluster, ranks, job.ranks, random, until))
        for start, end, claim in claims:
            in_force = [look for look in looks if look.at <= start][-1]
            for look in [in_force, *(look for look in looks if start < look.at <= end)]:
                states = {name: str(verdict.state) for name, verdict in look.verdicts.items()}
                assert holds(claim, look), (
                    f"seed {seed}, {look.at:.2f} s, {claim}: {look.group.summary} {states}"
                )
