"""One worker's part of a snapshot, which is all the processes beneath its own, down to the next worker."""

from collections.abc import Iterable
from typing import NamedTuple

from heartbeat.agent.outside.graph import Node, ThreadGraph
from heartbeat.agent.outside.subjects import Subject
from heartbeat.agent.outside.waits import name_of
from heartbeat.agent.outside.work import sign_of_work


class Patience(NamedTuple):
    """How long each kind of standstill may last, in seconds."""

    alone: float = 60.0  # Parked at no resting place.
    awaited: float = 20.0  # The same, for a rank that its peers wait for.
    polling: float = 60.0  # For such a rank that only checks something again and again, and sleeps between.
    backlog: float = 15.0
    deadlock: float = 3.0  # The threads are read one after another, so a circle must hold for a moment.
    in_view: float = 60.0  # For a rank that is parked in a collective, if its whole job is in view.


# With no history, and someone who waits for the answer because the job seems hung.
SHORT = Patience(awaited=3.0, polling=3.0, backlog=3.0, deadlock=2.0, in_view=3.0)


class Worker:
    def __init__(self, graph: ThreadGraph, subject: Subject, patience: Patience) -> None:
        self.graph, self.snapshot, self.subject, self.patience = graph, graph.snapshot, subject, patience
        root = self.snapshot.processes[subject.pid]
        self.family = [self.snapshot.processes[pid] for pid in root.family if graph.nodes.get(pid)] or [root]
        self.nodes = [node for process in self.family for node in graph.nodes[process.pid].values()]
        self.by_id = {node.thread.id: node for node in self.nodes}
        # The thread that does the worker's job. Beneath a wrapper script, that of the first Python process.
        first = next((process for process in self.family if process.python), root)
        named = (id for id in subject.threads if id != subject.pid)
        self.lead = next(filter(None, map(self.by_id.get, (*named, first.pid, root.pid))), self.nodes[0])

    def sign(self, node: Node) -> str:
        return sign_of_work(node.thread, node.process, self.snapshot)

    def other_workers(self, pids: Iterable[int]) -> tuple[str, ...]:
        workers = (process.worker for process in map(self.snapshot.processes.get, pids) if process)
        return tuple(dict.fromkeys(one for one in workers if one and one != self.subject.incarnation))

    def who(self, node: Node) -> str:
        thread, process = node.thread, node.process
        who = "it" if process is self.family[0] else name_of(process.pid, self.snapshot)
        if thread.id == process.pid:
            return who
        return f"thread {thread.id}" if who == "it" else f"a thread of {who}"

    def tell(self, node: Node) -> str:
        """Such as "process 7 (gzip) is blocked writing to a pipe"."""
        where = f" at {node.location}" if node.location else ""
        return f"{self.who(node)} is {node.reading.what or 'parked'}{where}"
