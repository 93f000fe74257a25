"""Tells which Strop this process has loaded. It is imported before the rest of the package.

Reading every file would slow the import, so that only notes how each one stood.
"""

import importlib.util
from pathlib import Path


def _stamps() -> dict[Path, tuple[int, int, int]] | None:
    extension = importlib.util.find_spec("strop._C")
    if extension is None or extension.origin is None:
        return None
    try:
        files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(extension.origin)]
        found = {file: file.stat() for file in files}
    except OSError:
        return None
    return {file: (x.st_ino, x.st_size, x.st_mtime_ns) for file, x in found.items()}


_at_import = _stamps()


def loaded_files() -> list[bytes] | None:
    """Their contents. None if they are no longer those that were imported, as after an upgrade."""
    try:
        contents = [file.read_bytes() for file in _at_import or ()]
    except OSError:
        return None
    return contents if contents and _stamps() == _at_import else None
