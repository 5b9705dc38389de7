"""The folder of forwarded requests."""

import os
import shutil

import pytest

from permafrost.store import recordings
from permafrost.store.interface import StoreError


def test_a_full_folder_takes_dumps_again_once_it_has_room_and_none_is_overwritten(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(recordings, "MAX_DUMPS", 2)
    dumps, folder = recordings.Dumps(), tmp_path / "dumps"
    for body in (b"1", b"2"):
        dumps.save(folder, "a", body)
    with pytest.raises(StoreError, match="full"):
        dumps.save(folder, "a", b"lost")
    (folder / "req-001-a.json").unlink()
    os.utime(folder, (0, 0))  # the file system's clock may not have ticked since the last dump
    dumps.save(folder, "a", b"3")
    assert [path.read_bytes() for path in sorted(folder.iterdir())] == [b"2", b"3"]
    shutil.rmtree(folder)
    dumps.save(folder, "a", b"4")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"4"]
