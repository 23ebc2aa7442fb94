import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Lab

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws from the constants of whichever of our modules have been imported. The examples would then
# depend on which tests have run before in the same process, and it has no setting against that.
with contextlib.suppress(ImportError):
    from hypothesis.internal.conjecture import providers

    providers.is_local_module_file = lambda path: False


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Starts real processes. Calls made in the test's own process see the same folders."""
    # A socket's path must be short, which pytest's own folders are not.
    with tempfile.TemporaryDirectory(prefix="hb", ignore_cleanup_errors=True) as runtime:
        lab = Lab(tmp_path, Path(runtime))
        for name in [name for name in os.environ if name.startswith("HEARTBEAT_")]:
            monkeypatch.delenv(name)
        for name in ("XDG_RUNTIME_DIR", "XDG_STATE_HOME"):
            monkeypatch.setenv(name, lab.env[name])
        yield lab
        lab.close()
