"""What a run has left on the disk."""

from pathlib import Path


def files_in(folder):
    """The bytes of each file below a folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
