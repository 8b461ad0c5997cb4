"""The script that every helper starts as. It takes a module's name, and the descriptor of a socket."""

from __future__ import annotations

import os
import sys

if __name__ == "__main__":
    if os.fork():
        os._exit(0)

    import socket
    from importlib import import_module
    from types import ModuleType

    # The package's own `__init__` would import torch, which takes seconds and hundreds of megabytes.
    package = sys.modules["torch_native"] = ModuleType("torch_native")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    _, module, descriptor = sys.argv
    os.set_inheritable(int(descriptor), False)
    import_module(module).main(socket.socket(fileno=int(descriptor)))
