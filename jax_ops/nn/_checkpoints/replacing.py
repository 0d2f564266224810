"""Replaces a set of files in a folder, all of them or none."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

# Holds the earlier files while the new ones move in, so it outlives only a killed process.
_EARLIER = ".earlier-save"


@contextlib.contextmanager
def replacing(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace those in `folder` that match `patterns`."""
    folder.mkdir(parents=True, exist_ok=True)
    check_not_interrupted(folder)
    with tempfile.TemporaryDirectory(prefix=".unfinished-save-", dir=folder) as temporary:
        draft = Path(temporary)
        yield draft
        new = sorted(draft.iterdir())
        for path in new:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        old = [path for path in folder.iterdir() if any(map(path.match, patterns))]
        earlier = folder / _EARLIER
        moves = [(path, earlier / path.name) for path in old]
        moves += [(path, folder / path.name) for path in new]
        earlier.mkdir()
        try:
            _move_all_or_none(moves)
        except BaseException:
            # It stays if undoing failed too, since it then holds the only copy.
            with contextlib.suppress(OSError):
                earlier.rmdir()
            raise
        earlier.rename(draft / _EARLIER)


def check_not_interrupted(folder: Path) -> None:
    if (folder / _EARLIER).exists():
        raise OSError(
            f"a save to {folder} is under way or was killed, so its files may be a mix of two. To "
            f"restore the earlier save, move the files in {folder / _EARLIER} back and remove it"
        )


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise
