"""Run at the start of every Python beneath `heartbeat run --auto`, which puts this folder on PYTHONPATH.

That may be any Python, so this file keeps to what 2.7 can parse. One that is too old is left alone.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install():
    # type: () -> None
    from importlib.machinery import SourceFileLoader

    # By its path: the name `heartbeat` may mean nothing in this Python, or something else.
    path = os.path.join(os.path.dirname(_HERE), "loader.py")
    loader = type(sys)("_heartbeat_loader")
    loader.__file__ = path
    SourceFileLoader(loader.__name__, path).exec_module(loader)
    loader.install()


def _run_the_hidden_one():
    # type: () -> None
    """Python imports only the first `sitecustomize` on its path. The next one runs as if it were that."""
    ours = [(place, entry) for place, entry in enumerate(sys.path) if os.path.abspath(entry) == _HERE]
    if not ours:
        return  # Another `sitecustomize` has run us.
    for place, _ in reversed(ours):
        del sys.path[place]
    this = sys.modules.pop("sitecustomize", None)
    try:
        # If there is none, Python ignores this ImportError as it would have ignored its own.
        __import__("sitecustomize")
    finally:
        # A launcher may make its children's PYTHONPATH from sys.path.
        sys.path.insert(*ours[0])
        del this  # Python 2 empties a module to which nothing refers.


_WANTED = os.environ.get("HEARTBEAT_AUTO", "").strip().lower() not in ("0", "false", "f", "no", "n", "off")
if _WANTED and sys.version_info >= (3, 10):
    try:  # noqa: SIM105
        _install()
    except Exception:
        pass  # The job starts all the same, and its status says that nothing reports.
_run_the_hidden_one()
