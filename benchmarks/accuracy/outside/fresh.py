"""Programs that were written after the code was done. They are scored in a table of their own.

Once the code has been mended on them, they move to faults.py and healthy.py.
"""

from benchmarks.accuracy.outside.builders import (
    REDIS,
    UPSTREAM,
    fault,
    gunicorn,
    healthy,
    huey,
    mpi,
    peer,
    start,
    torchrun,
    visitors,
)
from benchmarks.accuracy.outside.case import Beside, Program

# fmt: off
FRESH: list[Program] = [
    fault("Plain loops", "batches.py untold_worker", "celery/celery#1770, with a cause of our own"),
    fault("Plain loops", "batches.py endless_terminate", "python/cpython#78178, with a cause of our own"),
    fault("Plain loops", "batches.py endless_command", "themson/MurDocK#1"),
    fault("Plain loops", "batches.py tool_and_follower", "ucb-bar/hammer#630"),
    fault("Plain loops", "batches.py same_page", "arty-name/livejournal-export#9", UPSTREAM),
    fault("Plain loops", "batches.py finished_zone", "MarshalX/SalienSnake#5", UPSTREAM),
    fault("asyncio", "event_loops.py cancelled_spawn", "python/cpython#125502"),
    fault("asyncio", "event_loops.py uncancelled_thread", "ethereum/asyncio-run-in-process#18"),
    fault("asyncio", "event_loops.py stuck_event", "as suspected in chdsbd/kodiak#414", UPSTREAM),
    huey(fault, "one_error_stops_all", "coleifer/huey#686, with a cause of our own", "thread", "shop_tasks"),
    fault("APScheduler", "clocks.py starved_store", "agronholm/apscheduler#250"),
    fault("Dask", "clusters.py no_workers", "dask/distributed#2375, with a cause of our own"),
    fault("Python servers", "web_apps.py unread_access_log", "pallets/flask#4851, with a cause of our own"),
    gunicorn(fault, "junk_requests", "benoitc/gunicorn#2914, with a cause of our own", "--threads=4",
             visitors("steady"), Beside(start("web_apps.py junk_sender")), module="web_apps"),
    fault("Shell", "monitors.sh unclosed_string", "dnmfarrell/jp#1, with a cause of our own", computes=True),
    fault("Shell", "monitors.sh deaf_helper", "lynxthecat/cake-autorate#183, with a cause of our own", says="tail"),
    fault("Node and Go", "middleware.js forgotten_next", "NodeBB/NodeBB#2305", visitors("steady")),
    fault("Node and Go", "handlers.go nested_handler", "jarcoal/httpmock#75", visitors("steady")),
    mpi(fault, "lone_open", "CDAT/cdat#1545", rank=0, file="ensembles.py"),
    torchrun(fault, "wrong_store", "pytorch/pytorch#106365, with a cause of our own", rank=1, file="startups.py"),

    healthy("Plain loops", "chores.py draining_threads", "juewuer/learnpython"),
    healthy("Plain loops", "chores.py task_master", "newhuaszh/python", Beside(start("chores.py remote_worker"))),
    healthy("Plain loops", "chores.py queue_client", "dubrayn/dubrayn.github.io",
            Beside(start("chores.py remote_manager"))),
    healthy("Plain loops", "chores.py backup", "OPS445-Students-Summer2025/OPS445NAA-S25-NAA-Group-4"),
    healthy("Plain loops", "chores.py limited_step", "BrandonSmithJ/MatchupPipeline", UPSTREAM),
    healthy("Plain loops", "chores.py job_status", "murisfurder/provisioner",
            Beside(start("web_apps.py job_service"), 8200)),
    healthy("asyncio", "event_loops.py channel", "daidai21/read_source_code, with asyncio", peer("feed", 8200)),
    healthy("asyncio", "event_loops.py topics", "rguthriemsft/kafkatesting, with Redis", REDIS),
    healthy("asyncio", "event_loops.py acknowledger", "list-family/ansq", peer("feed", 8200)),
    huey(healthy, "until_night", "devsetgo/flask-celery-rabbitmq", "thread", "shop_tasks"),
    healthy("APScheduler", "clocks.py three_jobs", "Puttipong1234/PYBOTT-TODOLIST-NOTIFY"),
    healthy("Dask", "clusters.py slow_results", "DamonLee5/dask_sandbox"),
    healthy("Python servers", "web_apps.py demo", "zemian/my-python", visitors("burst")),
    healthy("Python servers", "web_apps.py file_server", "an example of http.server; its author is not known",
            Beside(start("web_apps.py slow_reader"))),
    healthy("Shell", "monitors.sh after_other_job", "VITA-Group/TAPE", Beside(("sleep", "400"))),
    healthy("Shell", "monitors.sh with_deadline", "EduardoSantanaSeverino/ExitContainer01", UPSTREAM),
    healthy("Node and Go", "middleware.js delayed_answers", "LongRunningServer.js; its author is not known",
            visitors("subscribers")),
    healthy("Node and Go", "handlers.go afterwork", "guranytou/GoStudy", visitors("burst")),
    mpi(healthy, "pool_map", "Fan-Feng/OptimizationFramework, with mpi4py.futures", file="ensembles.py"),
    torchrun(healthy, "first_download", "aurotripathy/pytorch-distributed-tut, with a download", file="startups.py"),
]
# fmt: on
