"""Strict mode, in which a valid call that goes to torch is an error."""

from __future__ import annotations

import os

from torch_native.errors import StrictError
from torch_native.torch_private import hidden_from_dynamo

LENIENT = ("", "0", "false", "no", "off", "n", "f")


def is_strict() -> bool:
    return os.environ.get("TORCH_NATIVE_STRICT", "").lower() not in LENIENT


@hidden_from_dynamo
def object_if_strict(op: str, reason: str) -> None:
    """Call this once torch has served the call, since an invalid one must get torch's error."""
    if reason and is_strict():
        raise StrictError(f"{op} went to torch because {reason}, and TORCH_NATIVE_STRICT is set")
