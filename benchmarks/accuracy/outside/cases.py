"""Every program that is watched from outside, by name.

To add one, write a function in a file of programs/ (or a new file) that calls `mark()`, and end the line that a report
should show with `# here: FUNCTION`. Then add a line to faults.py or healthy.py, or to fresh.py if the code was not
mended on it. A source such as `coleifer/huey#618` is a thread on GitHub, and one such as `esc/python-parallel-talk`
is a repository there. Only the pattern is taken from it.
"""

from dataclasses import replace

from benchmarks.accuracy.outside.faults import FAULTS
from benchmarks.accuracy.outside.fresh import FRESH
from benchmarks.accuracy.outside.healthy import HEALTHY

PROGRAMS_BY_NAME = {
    case.name: case
    for case in (*FAULTS, *HEALTHY, *(replace(one, name=f"{one.name}-fresh", fresh=True) for one in FRESH))
}
# Those of which `--record` keeps a recording: one for each way in which the core uses what is seen from outside.
RECORDED = (
    "outside-fault-loops-unread-stderr",
    "outside-fault-servers-dead-engine",
    "outside-fault-apscheduler-silent-job",
    "outside-fault-counter-leaked-mutex",
    "outside-fault-mpi-silent-input",
    "outside-fault-ddp-3-mismatch-extra-barrier-0-log-own-launcher",
    "outside-healthy-mpi-long-output",
    "outside-healthy-ddp-2-pause-checkpoint-0-checkpoint-own-launcher",
)
