"""Keeps a fork from hanging or crashing the child while a detector is open.

A child has only the thread that forked. A lock that another thread held would stay locked, and a runtime that
is destroyed would wait for workers that are gone. So a fork waits for the passes in progress, and the child never
frees what it inherited; its detectors open their models again.
"""

import ctypes
import os
import threading
import weakref

_locks: "weakref.WeakKeyDictionary[object, threading.RLock]" = weakref.WeakKeyDictionary()
_held: list["threading.RLock"] = []
_registry = threading.RLock()


def guard(owner: object, lock: "threading.RLock") -> None:
    """`owner` holds a runtime, which is used only under `lock`."""
    with _registry:
        _locks[owner] = lock


def _before() -> None:
    _registry.acquire()
    _held.extend([_registry, *_locks.values()])
    for lock in _held[1:]:
        lock.acquire()


def _after() -> None:
    while _held:
        _held.pop().release()


def _after_in_child() -> None:
    for owner in list(_locks):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a list of them would be freed when Python exits
    _after()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
