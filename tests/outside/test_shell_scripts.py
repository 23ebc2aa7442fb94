"""What the view makes of real shell scripts and pipelines."""

from heartbeat.core.text import revealed
from tests.outside.watch import Watch


def start(lab, name, source, shell="bash"):
    (lab.folder / f"{name}.sh").write_text(source)
    return lab.spawn(shell, lab.folder / f"{name}.sh").pid


def test_a_filter_is_held_up_by_a_daemon_but_not_by_jobs_whose_output_it_merges(lab):
    sources = {
        "merged": "(sleep 100 & sleep 100 &) | cat",
        "setsid": "(setsid sleep 100 &) | cat",
        "nohup": "(nohup sleep 100 &) | cat",
    }
    with Watch({name: start(lab, name, source) for name, source in sources.items()}) as watch:
        watch.until(lambda name, seen: name == "merged" or "left behind" in revealed(seen.what))
        assert all(not watch.look()["merged"].deadline for _ in range(4))
