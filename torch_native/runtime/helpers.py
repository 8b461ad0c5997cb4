"""Starts a helper: a process that runs one module of ours, without torch and without the user's script."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.spawn import get_executable
from pathlib import Path

_MAIN = Path(__file__).with_name("helper_main.py")


def start(module: str, environment: Mapping[str, str], is_silent: bool = False) -> socket.socket:
    """Returns our end of a socket. The module's `main` gets the other.

    A helper is not our child, and has no terminal. So nothing waits for it, and Ctrl-C does not reach it.
    """
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever the program's default timeout is
    theirs.setblocking(True)
    output = subprocess.DEVNULL if is_silent else None
    with theirs:
        subprocess.run(
            [get_executable(), "-P", _MAIN, module, str(theirs.fileno())],
            env={**environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return ours
