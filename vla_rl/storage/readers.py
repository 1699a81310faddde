"""A live run prunes its older checkpoints. It leaves one alone while another command holds a shared lock on it."""

import contextlib
import fcntl
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path

from vla_rl.errors import InputError
from vla_rl.storage.record import RECORD


class Hold:
    """A shared lock. It lasts until `release`, or until nothing refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.release = weakref.finalize(self, os.close, descriptor)


_holds: weakref.WeakValueDictionary[Path, Hold] = weakref.WeakValueDictionary()


def is_in_a_run(folder: Path) -> bool:
    return folder.parent.name == "checkpoints" and bool(re.fullmatch(r"step_\d+", folder.name))


def hold(folder: Path) -> Hold | None:
    """None for a folder that no run prunes, and on a file system without locks."""
    if (known := _holds.get(folder)) and known.release.alive:
        return known
    if not is_in_a_run(folder):
        return None
    try:
        descriptor = os.open(folder / RECORD, os.O_RDONLY | os.O_NONBLOCK)
        held = Hold(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return None
    _holds[folder] = held
    return held


def delete_unless_held(folder: Path, trash: Path) -> None:
    """Renames it to `trash` first, so that no reader sees it half deleted. A run's own hold does not count."""
    if own := _holds.get(folder.resolve()):
        own.release()
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((folder / RECORD).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # nobody can hold it either
            pass
        folder.rename(trash)
    shutil.rmtree(trash)


def deleted(folder: Path) -> InputError:
    advice = (
        " A run prunes its older checkpoints as it trains. Run the command again with the run's folder, which means "
        "its latest checkpoint, or raise that run's train.keep_checkpoints."
    )
    return InputError(f"The checkpoint {folder} was deleted while it was being opened.{advice * is_in_a_run(folder)}")


@contextlib.contextmanager
def reading(*folders: Path) -> Iterator[None]:
    """If one of the folders disappears, that is the cause of whatever error follows."""
    try:
        yield
    except Exception:
        if gone := [folder for folder in folders if not folder.exists()]:
            raise deleted(gone[0]) from None
        raise
