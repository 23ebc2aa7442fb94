"""Run at the start of every Python beneath `heartbeat run --auto`.

Where Heartbeat is installed, `heartbeat-auto.pth` runs this file. Any other Python imports it from PYTHONPATH,
or through the link that `copy-library` makes. That may be any version, so this file keeps to what 2.7 can parse.
One that is too old gets no adapters.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable  # noqa: F401

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install():
    # type: () -> None
    from importlib.machinery import SourceFileLoader

    # By its path: the name `heartbeat` may mean nothing in this Python, or something else.
    path = os.path.join(os.path.dirname(_HERE), "loader.py")
    if not os.path.exists(path):  # This file is a link.
        path = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "loader.py")
    loader = type(sys)("_heartbeat_loader")
    loader.__file__ = path
    SourceFileLoader(loader.__name__, path).exec_module(loader)
    loader.install()
    _leave_mark()


def _leave_mark():
    # type: () -> None
    """`run` warns of a Python that leaves none. It removes the folder once it has seen enough."""
    records = os.environ.get("HEARTBEAT_RUN_DIR") or os.environ["HEARTBEAT_DIR"]
    os.close(os.open(os.path.join(records, "reached", str(os.getpid())), os.O_CREAT | os.O_WRONLY, 0o600))


def _restore_empty_entry():
    # type: () -> None
    """Where PYTHONPATH was empty, `$PYTHONPATH:/x` would have begun with an empty entry: the working folder.

    Our folder is in that entry's place. `run` spells it with a final `/.` when it stands for an empty value.
    """
    placeholder = os.path.join(_HERE, os.curdir)
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _HERE]
    if placeholder not in entries:
        return
    own = ["" if entry == placeholder else entry for entry in entries] if len(entries) > 1 else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_HERE] + own)  # noqa: RUF005
    if own:
        # Python keeps only the first of equal entries.
        earlier = [_HERE] + [os.path.abspath(entry) for entry in own[: own.index("")]]
        place, working = 1 + max(sys.path.index(entry) for entry in earlier), os.getcwd()
        if working not in sys.path[:place]:
            sys.path[place:] = [working] + [entry for entry in sys.path[place:] if entry != working]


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


def _attempt(step):
    # type: (Callable[[], object]) -> None
    try:  # noqa: SIM105
        step()
    except Exception:
        pass  # The job starts all the same, and its sidecar says that it was not reached.


_WANTED = os.environ.get("HEARTBEAT_AUTO", "").strip().lower() not in ("0", "false", "f", "no", "n", "off")
if _WANTED and sys.version_info >= (3, 10):
    _attempt(_install)
if __name__ == "sitecustomize":
    _attempt(_restore_empty_entry)
    _run_the_hidden_one()
