"""Whether any thread or task can still end a wait, from a program's source and the lines at which its threads are.

In each program a comment such as `# thread: sleep` puts a thread at that line, in that kind of wait. One that begins
with `well` is there only in the program's healthy twin.
"""

import re
import textwrap

import pytest
from msgspec.structs import replace

from heartbeat.agent.outside.python.places import place_of
from heartbeat.agent.outside.snapshot import Ahead, Call, Circling, Place, Spot, Task, Wait
from heartbeat.agent.outside.source.lines import line_of
from heartbeat.core.model.stacks import Frame, Thread
from tests.outside.snapshots import FUTEX, LISTENS, NOW, THEN, at, awake, parked, process, see, sleep

FILE, LIBRARY = "/job/job.py", "/usr/lib/python3.11/"
PREAMBLE = """\
import asyncio, queue, signal, threading, time
import acme
def heartbeat():
    while True:
        print("alive")
        time.sleep(1)  # thread: sleep
"""
# For each kind of wait: the library's frame in a thread, and in a task.
CALLS = {
    "event": ("threading:wait", "asyncio/locks:wait"),
    "get": ("queue:get", "asyncio/queues:get"),
    "put": ("queue:put", "asyncio/queues:put"),
    "drain": ("queue:join", "asyncio/queues:join"),
    "join": ("threading:join", ""),
    "accept": ("socket:accept", ""),
    "sleep": ("", "asyncio/tasks:sleep"),
    "await": ("", ""),
}


def library(call):
    file, _, function = call.partition(":")
    return [Frame(function, f"{LIBRARY}{file}.py", 1)] if call else []


def seen(program, *others, well=False):
    source = PREAMBLE + textwrap.dedent(program)
    threads, tasks = [], []
    for number, text in enumerate(source.splitlines(), 1):
        marker = re.search(r"# (well )?(main|thread|joined|task): (\w+)$", text)
        if not marker or (marker[1] and not well):
            continue
        _, who, kind = marker.groups()
        own = Frame("<module>" if who == "main" else "work", FILE, number)
        outer = library("threading:_bootstrap") if who in ("thread", "joined") else []
        id = {"main": 1, "joined": 2, "task": 0}.get(who, 100 + number)
        stack = Thread(pid=1, id=id, frames=(*library(CALLS[kind][who == "task"]), own, *outer))
        place = place_of(stack, lambda frame, callee: line_of(source.encode(), frame.line, FILE, callee))
        if who == "task":
            tasks.append(Task(place, THEN))
        elif kind == "sleep":
            circling = place.loop and Circling(place.loop, place.location, THEN)
            threads.append(awake(id, place, wait=sleep(1), last_place=place, circling=circling))
        else:
            place = replace(place, joined=2 * (kind == "join"))
            threads.append(
                parked(id, LISTENS if kind == "accept" else FUTEX, place, last_place=place, active=True)
            )
    if tasks:
        threads.append(awake(1, at(1, Spot.LOOP), wait=Wait(Call.EVENTS, timeout=1.0), tasks=tuple(tasks)))
    return see(process(*sorted([*threads, *others], key=lambda thread: thread.id), self_contained=True))


def line(program, marker):
    lines = (PREAMBLE + textwrap.dedent(program)).splitlines()
    return next(f"job.py:{n}" for n, text in enumerate(lines, 1) if re.search(f"# {marker}", text))


EVENT = """
    ready = threading.Event()
    def load():
        time.sleep(1)  # well thread: sleep
        ready.set()
    threading.Thread(target=load).start()
    ready.wait()  # main: event
"""
SUPPLIER_GONE = {
    "an event": EVENT,
    "a queue that goes by other names in its threads": """
        def produce(outbox):
            for item in range(9):
                time.sleep(1)  # well thread: sleep
                outbox.put(item)
        jobs = queue.Queue()
        threading.Thread(target=produce, args=(jobs,)).start()
        while True:
            print(jobs.get())  # main: get
    """,
    "a queue, while another one is filled": """
        jobs, logs = queue.Queue(), queue.Queue()
        def produce():
            time.sleep(1)  # well thread: sleep
            jobs.put(1)
        def log():
            while True:
                logs.put("line")
                time.sleep(1)  # thread: sleep
        jobs.get()  # main: get
    """,
    "room in a queue": """
        class Writer(threading.Thread):
            def __init__(self, rows):
                self.inbox = rows
            def run(self):
                while True:
                    self.store()
                    time.sleep(1)  # well thread: sleep
            def store(self):
                print(self.inbox.get())
        rows = queue.Queue(2)
        Writer(rows).start()
        for row in range(9):
            rows.put(row)  # main: put
    """,
    "the end of a queue whose consumer idles": """
        jobs = queue.Queue()
        def consume():
            while True:
                jobs.get()  # thread: get
                time.sleep(1)  # well thread: sleep
                jobs.task_done()
        jobs.put(1)
        jobs.join()  # main: drain
    """,
    "a sentinel": """
        jobs = queue.Queue()
        def produce():
            time.sleep(1)  # well thread: sleep
            jobs.put(None)
        def consume():
            while jobs.get():  # joined: get
                pass
        consumer.join()  # main: join
    """,
    "a count that is polled": """
        finished = []
        def work(item):
            time.sleep(1)  # well thread: sleep
            finished.append(item)
        while len(finished) < 3:
            print(len(finished))
            time.sleep(1)  # main: sleep
    """,
    "a consumer for a queue that is being filled": """
        jobs = queue.Queue()
        def consume():
            while True:
                jobs.get()  # well thread: get
        while True:
            jobs.put(1)
            time.sleep(1)  # main: sleep
    """,
    "a count that a progress bar shows": """
        class Download:
            def __init__(self):
                self.done = 0
            def work(self):
                time.sleep(1)  # well thread: sleep
                self.done += 1
            def follow(self):
                threading.Thread(target=self.work).start()
                while self.done < 9:
                    bar.update(self.done - bar.n)
                    time.sleep(1)  # main: sleep
        Download().follow()
    """,
    "an order to stop that comes after the join": """
        stop = threading.Event()
        def keepalive():
            while not stop.is_set():
                acme.report()
                time.sleep(1)  # joined: sleep
        def limit():
            time.sleep(1)  # well thread: sleep
            stop.set()
        watcher.join()  # main: join
        stop.set()
    """,
    "a task's event": """
        async def load(done):
            await asyncio.sleep(1)  # well task: sleep
            done.set()
        async def main():
            ready = asyncio.Event()
            asyncio.create_task(load(ready))
            await ready.wait()  # task: event
        asyncio.run(main())
    """,
    "a task's future": """
        async def read(pending):
            await asyncio.sleep(1)  # well task: sleep
            pending.pop(1).set_result(1)
        async def main():
            answer = asyncio.get_running_loop().create_future()
            pending[1] = answer
            await answer  # task: await
        asyncio.run(main())
    """,
    "a consumer that is gathered": """
        async def produce(jobs):
            await asyncio.sleep(1)  # well task: sleep
            await jobs.put(1)
        async def consume(jobs):
            while True:
                await jobs.get()  # task: get
        async def tick():
            while True:
                await asyncio.sleep(1)  # task: sleep
        async def main():
            jobs = asyncio.Queue()
            await asyncio.gather(produce(jobs), consume(jobs), tick())  # task: await
        asyncio.run(main())
    """,
    "a task that has swallowed its cancellation": """
        async def work():
            while True:
                try:
                    await asyncio.sleep(1)  # task: sleep
                except asyncio.CancelledError:
                    pass
        async def save():
            await asyncio.sleep(1)  # well task: sleep
        async def main():
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks)  # task: await
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("program", SUPPLIER_GONE.values(), ids=SUPPLIER_GONE)
def test_a_heartbeat_excuses_no_wait_but_a_thread_that_can_end_it_does(program):
    stuck = seen(program)
    assert (stuck.doing, stuck.since, stuck.deadline, stuck.standstill) == ("still", THEN, 60, "limited")
    assert line(program, "(main|task): (?!sleep)" if "task:" in program else "main") in stuck.what
    assert seen(program, well=True).since is None


SHUTDOWN = """
    stop = threading.Event()
    def serve():
        while not stop.is_set():
            listener.accept()  # joined: accept
    {before}
    server.join()  # main: join
"""


@pytest.mark.parametrize("before", ["stop.set()", "self.running = False", "server.stop()"])
def test_a_thread_that_was_told_to_stop_may_not_rest(before):
    program = SHUTDOWN.format(before=before)
    stuck = seen(program)
    assert (stuck.doing, stuck.location) == ("still", line(program, "main"))
    assert line(program, "joined") in stuck.what


@pytest.mark.parametrize(
    "before",
    [
        "go.set()",
        "timer.cancel()",
        "stop.set(); server.start()",
        "if once: stop.set()",
        "running = False",
        "signal.signal(15, lambda *_: server.stop())",
        "class Bot: running = False",
    ],
)
def test_a_thread_that_was_not_told_to_stop_may_rest(before):
    assert seen(SHUTDOWN.format(before=before)).since is None


WELL = {
    "a signal's handler sets the event": EVENT + "    signal.signal(signal.SIGINT, lambda *_: ready.set())",
    "a library may call what sets it": f"""{EVENT}
    def listen():
        acme.subscribe(load)
        while True:
            acme.dispatch()  # thread: sleep
    listen()
    """,
    "a supervisor may start the supplier again": f"""{EVENT}
    def supervise():
        while True:
            threading.Thread(target=load).start()
            time.sleep(1)  # thread: sleep
    supervise()
    """,
    "nobody is meant to set it": "forever = threading.Event()\nforever.wait()  # main: event\nacme.close()",
    "a consumer idles beside a main thread that sleeps": """
        jobs = queue.Queue()
        def consume():
            while True:
                jobs.get()  # thread: get
        jobs.put(1)
        while True:
            time.sleep(1)  # main: sleep
    """,
    "a producer is left behind by a main thread that works on": """
        rows = queue.Queue(1)
        def prefetch():
            for row in range(9):
                rows.put(row)  # thread: put
        rows.get()
        for page in range(99):
            acme.send(page)
            time.sleep(1)  # main: sleep
    """,
    "Ctrl-C gives the order to stop": """
        halt = threading.Event()
        def monitor():
            while not halt.is_set():
                time.sleep(1)  # joined: sleep
        try:
            watcher.join()  # main: join
        except KeyboardInterrupt:
            halt.set()
    """,
    "a thread that was told to stop works off its queue": """
        jobs = queue.Queue()
        def consume():
            while jobs.get():
                time.sleep(1)  # joined: sleep
        jobs.put(None)
        consumer.join()  # main: join
    """,
    "a thread that was told to stop works until its queue raises": """
        def consume():
            try:
                while True:
                    jobs.get_nowait()
                    time.sleep(1)  # joined: sleep
            except queue.Empty:
                pass
        stop.set()
        consumer.join()  # main: join
    """,
    "a thread that does real work is joined, and would be stopped afterwards": """
        stop = threading.Event()
        def poll():
            while not stop.is_set():
                os.listdir(".")
                time.sleep(1)  # joined: sleep
        poller.join()  # main: join
        stop.set()
    """,
    "the main thread stays alive on an event beside a server": """
        done = threading.Event()
        def serve():
            listener.accept()  # thread: accept
        def close():
            done.set()
        done.wait()  # main: event
        listener.close()
    """,
    "an idle helper is joined before a thread that works for ever": """
        mails = queue.Queue()
        def mail():
            while True:
                print(mails.get())  # joined: get
        def work():
            while True:
                os.listdir(".")
                time.sleep(1)  # thread: sleep
        mails.put("started")
        for thread in threads:
            thread.join()  # main: join
    """,
    "a handler of the log fills the queue": """
        records = queue.Queue()
        class Handler(logging.Handler):
            def emit(self, record):
                records.put(record)
        while True:
            records.get()  # main: get
    """,
    "a task's wait has a time limit": """
        async def load():
            ready.set()
        async def main():
            ready = asyncio.Event()
            async with asyncio.timeout(300):
                await ready.wait()  # task: event
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("program", WELL.values(), ids=WELL)
def test_a_wait_that_may_end_or_is_meant_to_last_is_no_stall(program):
    assert seen(program).since is None


def test_a_thread_whose_stack_has_not_been_read_may_end_any_wait():
    assert seen(EVENT, awake(7)).since is None


def test_a_heartbeat_may_outlive_only_a_main_thread_that_did_nothing_but_start_it():
    exits = parked(1, FUTEX, Place(spot=Spot.HELPERS, exiting=True, joins=True))
    assert seen("", exits).since is None
    assert seen("", replace(exits, active=True)).location == line("", "thread")


def test_what_the_source_suggests_does_not_hide_a_later_stall_that_can_be_confirmed():
    stuck = parked(7, sleep(9999), at(2, in_task=True), last_place=Place(ahead=Ahead()))
    assert seen(EVENT, replace(stuck, ran_at=NOW - 5)).standstill == "limited"
    assert seen(EVENT, replace(stuck, ran_at=NOW - 61)).standstill == "task"


def test_a_wait_counts_from_the_last_task_of_a_pool():
    idle = parked(7, FUTEX, Place(spot=Spot.GET, chore=True, pooled=True))
    assert seen(EVENT, replace(idle, ran_at=NOW - 3)).since == NOW - 3
