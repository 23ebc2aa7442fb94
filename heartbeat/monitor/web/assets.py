"""The files of the status page, which ship inside the package."""

from pathlib import Path

_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}


def load_assets() -> dict[str, tuple[str, bytes]]:
    """Type and content by URL path. Read once: no request names a file, and an upgrade mixes no versions."""
    assets = {}
    # Not through importlib.resources, which would load zipfile into every sidecar.
    for file in Path(__file__).with_name("static").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            assets["/" if file.name == "index.html" else f"/static/{file.name}"] = kind, file.read_bytes()
    return assets
