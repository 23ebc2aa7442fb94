import errno
import types

from heartbeat.system import logs


def test_repeated_errors_turn_into_counts(caplog, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(logs, "time", clock)
    repeats = logs.Repeats()
    for now in range(100):  # noqa: B007
        repeats.warn("refused", "n1: refused")
    repeats.warn("dns", "n2: no such name")
    assert caplog.messages == [
        "n1: refused",
        "n1: refused",
        "n1: refused; more of these will be counted",
        "n1: refused (60 more of these)",
        "n2: no such name",
    ]


def test_a_shortage_of_the_systems_is_one_line_and_a_bug_has_its_traceback(caplog):
    for error in OSError(errno.EMFILE, "Too many open files"), KeyError():
        try:
            raise error
        except Exception:
            logs.Repeats().warn("probe", "a fault", trace=True)
    assert [(record.message, bool(record.exc_info)) for record in caplog.records] == [
        ("a fault (Too many open files)", False),
        ("a fault", True),
    ]
