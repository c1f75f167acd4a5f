"""Kills and full disks, at each moment of a write in turn."""

import errno
import io
import itertools
import os
import signal
import sys
import traceback
from unittest import mock

import onnxgrad as og
from onnxgrad.export import drafts

_CHANGES = {"os.rename", "os.remove", "os.link", "os.symlink", "os.truncate"}


def forked(action):
    """Run `action` in a child process, and return the child's id."""
    if child := os.fork():
        return child
    try:
        action()
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kills(prepare, action):
    """Yield after `action` has been killed before its first change to a folder, its second, ..."""

    def doomed(moment):
        changes = itertools.count()

        def hook(event, _):
            if event in _CHANGES and next(changes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        action()

    for moment in itertools.count():
        prepare()
        code = exit_code(forked(lambda: doomed(moment)))  # noqa: B023
        assert code in (0, -signal.SIGKILL)
        if code == 0:
            assert moment > 0
            return
        yield moment


def full_disks(action):
    """Yield the error of `action` when the disk fills at its first write, its second, ..."""
    room = 0

    def use_room():
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    class File(io.FileIO):
        def write(self, data):
            use_room()
            return super().write(data)

    def opened(path, mode, buffering=-1, opener=None):
        use_room()
        return File(os.fspath(path), mode, opener=opener)

    for moment in itertools.count():
        room = moment
        try:
            with mock.patch.object(drafts, "open", opened, create=True):
                action()
        except og.Error as error:
            yield error
        else:
            assert moment > 0
            return
