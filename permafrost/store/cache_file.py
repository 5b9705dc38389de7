"""A SQLite file that is only a cache. When it is damaged, it is set aside and begun anew."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from permafrost.store.database import Connection, Sqlite
from permafrost.store.interface import Damaged, Replaced, SetAside, StoreError

# Nobody can tell whose text is in a damaged file, or how old it is. So it is not kept for long.
KEPT_S = 3600


class CacheFile(Sqlite):
    @contextmanager
    def transaction(self, exclusive: bool = False, synced: bool = True) -> Iterator[Connection]:
        try:
            with super().transaction(exclusive, synced) as db:
                yield db
        except (Damaged, Replaced) as error:
            self.close()
            with _moving(self.path):
                for suffix in ("-wal", "-shm"):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    self.path.replace(aside(self.path))
            raise SetAside(str(error)) from error

    def scrub(self) -> None:
        with _moving(aside(self.path)):
            aside(self.path).unlink(missing_ok=True)
        super().scrub()


def aside(path: Path) -> Path:
    """There is only one, so a second takes the place of the first."""
    return path.with_suffix(".damaged")


def expire_aside(path: Path, now: float) -> None:
    with _moving(kept := aside(path)), suppress(FileNotFoundError):
        if now - kept.stat().st_mtime >= KEPT_S:
            kept.unlink()


@contextmanager
def _moving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot take {path} away: {error.strerror}") from None
