"""`heartbeat copy-library`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

from heartbeat.cli.output import write
from heartbeat.cli.signatures import Argument
from heartbeat.core.errors import UsageError

_PACKAGE = Path(__file__).parents[2]
_PARTS = "__init__.py", "torch.py", "worker/**/*.py", "instrument/**/*.py"


def copy_library(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="An empty volume that the job's container mounts too.")
    ],
) -> None:
    """Lend the adapters to an image that lacks Heartbeat.

    It copies the worker library, and makes the folder DIR/workers for the records and the folder DIR/start, which
    starts the adapters in any Python that has it on its path. Run it in an init container.

    \b
    Examples:
      heartbeat copy-library /run/heartbeat
    """
    folder = folder.absolute()
    library, records, start = folder / "heartbeat", folder / "workers", folder / "start"
    os.umask(0o022)  # The job may run as any user.
    try:
        for source in (path for part in _PARTS for path in _PACKAGE.glob(part)):
            copy = library / source.relative_to(_PACKAGE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        # A link, so that the folder may be mounted anywhere and still leads to the library.
        start.mkdir(exist_ok=True)
        (start / "sitecustomize.py").unlink(missing_ok=True)
        (start / "sitecustomize.py").symlink_to(library / "instrument/site/sitecustomize.py")
        if not records.is_dir():
            records.mkdir()
            records.chmod(folder.stat().st_mode & 0o777)  # As open as the volume.
    except OSError as error:
        why = error.strerror or "it holds this very library"
        raise UsageError(
            f"cannot copy the library to {folder}: {why}; name an empty, writable folder"
        ) from None
    write(f"Give the job HEARTBEAT_RUN_DIR={records}, and mount {start} as its Python's lib/pythonXY.zip.\n")
