"""Gives a new file or folder the permissions of the one that it is about to replace."""

import contextlib
import functools
import operator
import os
import stat
from collections.abc import Sequence
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def _copy_access_lists(old: Path, new: Path) -> None:
    """Replaces `new`'s access lists with `old`'s, dropping any that it inherited from its folder."""
    for name in _ACCESS_LISTS if hasattr(os, "getxattr") else ():
        with contextlib.suppress(OSError):
            os.removexattr(new, name)
        with contextlib.suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))


def _give(new: Path, olds: Sequence[tuple[Path, os.stat_result]]) -> None:
    """Gives `new` the old files' permissions, so that it admits nobody whom any of them kept out."""
    first, status = olds[0]
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):  # only a member may give a group, and only root an owner
            os.chown(new, owner, group)
    _copy_access_lists(first, new)
    mode = functools.reduce(operator.and_, (stat.S_IMODE(each.st_mode) for _, each in olds))
    if {each.st_gid for _, each in olds} != {new.stat().st_gid}:
        # The group has changed, so the group and others get only the access that both had.
        everyones = mode & (mode >> 3) & 0o7
        mode = mode & ~0o77 | everyones << 3 | everyones
    if stat.S_IMODE(new.stat().st_mode) != mode:  # a file system without permissions would refuse
        new.chmod(mode)


def keep_permissions(old: Path, new: Path) -> None:
    """Copies the mode, group, owner and access list. Nothing happens if there is no `old`.

    In a folder, each entry copies the old entry of the same name. A new file or subfolder gets the
    permissions that all the old files or folders had in common.
    """
    if not old.exists():
        return
    olds = {path.relative_to(old): (path, path.stat()) for path in (old, *old.rglob("*")) if path.exists()}
    for path in (*new.rglob("*"), new):
        if namesake := olds.get(path.relative_to(new)):
            _give(path, [namesake])
        elif kind := [each for each in olds.values() if stat.S_ISDIR(each[1].st_mode) == path.is_dir()]:
            _give(path, kind)
