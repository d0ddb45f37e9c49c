"""Keeps a fork from hanging or crashing the child while a detector is open.

A child has only the thread that forked. A lock that another thread held would stay locked, and a runtime that
is destroyed would wait for workers that are gone. So a fork waits for the passes in progress, and the child never
frees what it inherited; its detectors open their models again.
"""

import ctypes
import os
import threading
import weakref

_runtime_locks: "weakref.WeakKeyDictionary[object, threading.RLock]" = weakref.WeakKeyDictionary()
_held_during_fork: list["threading.RLock"] = []
_registry_lock = threading.RLock()


def guard(owner: object, lock: "threading.RLock") -> None:
    """Make every fork wait for `lock`, under which `owner` uses its runtime, and keep children from freeing it."""
    with _registry_lock:
        _runtime_locks[owner] = lock


def _acquire_all() -> None:
    _registry_lock.acquire()
    _held_during_fork.append(_registry_lock)
    for lock in list(_runtime_locks.values()):
        lock.acquire()
        _held_during_fork.append(lock)


def _release_all() -> None:
    while _held_during_fork:
        _held_during_fork.pop().release()


def _after_in_child() -> None:
    for owner in list(_runtime_locks):
        # Leak a reference. Keeping the owners in a list would not do, since Python frees that when it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_after_in_child)
