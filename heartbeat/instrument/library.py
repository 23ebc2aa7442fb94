"""Decides which copy of the worker library a job's process uses, so that it has one record and no more.

| What `import heartbeat` means in the job | The adapters come from | The job's own calls |
|---|---|---|
| A copy that has adapters | That copy | Are that copy's |
| A copy without adapters | The sidecar's | Are pointed at the sidecar's |
| Nothing | The sidecar's | Import the sidecar's, under the usual name |
| A module of the job's own | The sidecar's | |

The sidecar's copy is lent under the name `_heartbeat`, which leaves `heartbeat` to the job, and without the
folder that it is installed in, which would put the sidecar's packages in the way of the job's. The loader runs
this file by its path, before any of that is decided, so it imports nothing of Heartbeat's.
"""

from __future__ import annotations

import builtins
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_LENT = "_heartbeat"
_LENT_PARTS = ("", "worker", "instrument", "torch")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Library:
    """A finder too, of the lent modules under both their names."""

    def __init__(self) -> None:
        self._name = ""
        sys.meta_path.insert(1, self)  # Behind the loader's hook.

    def start(self, adapter: str) -> None:
        # Heartbeat's own commands may run beneath `--auto`, and their gRPC servers are no workers.
        if "heartbeat.cli.main" not in sys.modules:
            self._import(".instrument.adapter").start(adapter)

    def join(self, module: ModuleType) -> None:
        """The job has imported `heartbeat` or `heartbeat.torch`. If that is a second copy, redirect its calls."""
        package = sys.modules["heartbeat"]
        if (
            package.__name__ == _LENT
            or not hasattr(package, "should_stop")
            or not _has(package.__spec__, "worker")
        ):
            return
        ours = self._import(module.__name__.removeprefix("heartbeat"))
        if ours is not module:
            for name in ours.__all__:
                if name in vars(ours):  # Not the client's classes, which load on first use.
                    setattr(module, name, getattr(ours, name))

    def alias(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, _Alias())  # type: ignore[arg-type]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        aliased = package == "heartbeat" and getattr(sys.modules.get(package), "__name__", "") == _LENT
        if package != _LENT and not aliased:
            return None
        if rest.partition(".")[0] not in _LENT_PARTS:
            mend = "--auto lends only the worker's calls; install heartbeatd in this environment"
            raise ModuleNotFoundError(f"No module named 'heartbeat.{rest}': {mend}", name=name)
        if aliased:
            return self.alias(name)
        if rest:
            spec = PathFinder.find_spec(name, path)
        else:
            spec = ModuleSpec(name, None, origin=os.path.join(_PACKAGE, "__init__.py"))
            spec.submodule_search_locations, spec.has_location = [_PACKAGE], True
        if spec is not None and spec.origin:
            spec.loader = _Renaming(name, spec.origin)
        return spec

    def _import(self, part: str) -> Any:
        self._name = self._name or ("heartbeat" if _job_has_adapters() else _LENT)
        return import_module(self._name + part)


def _job_has_adapters() -> bool:
    if "heartbeat" in sys.modules:
        return _has(sys.modules["heartbeat"].__spec__, "instrument/loader.py")
    # Servers put the working folder first on the path later, and a `heartbeat.py` there must stay importable.
    local = PathFinder.find_spec("heartbeat", [""])
    return _has(local if local and local.origin else find_spec("heartbeat"), "instrument/loader.py")


def _has(spec: ModuleSpec | None, part: str) -> bool:
    folders = (spec and spec.submodule_search_locations) or ()
    return any(os.path.exists(os.path.join(folder, part)) for folder in folders)


def _import_renamed(
    name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if not level and name.partition(".")[0] == "heartbeat":
        name = _LENT + name.removeprefix("heartbeat")
    return builtins.__import__(name, scope, local, fromlist, level)


class _Renaming(SourceFileLoader):
    """Loads a lent module, in whose import statements `heartbeat` then means the lent package."""

    _BUILTINS = {**vars(builtins), "__import__": _import_renamed}  # noqa: RUF012

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._BUILTINS
        super().exec_module(module)


class _Alias:
    """Gives the job a lent module under its usual name."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_LENT + module.__name__.removeprefix("heartbeat"))
