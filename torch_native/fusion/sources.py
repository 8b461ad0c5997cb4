"""The nodes of Dynamo's graph in the user's own words: the names of inputs and calls, and their lines."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import fx

from torch_native.fusion.dynamo_private import source_of

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?:    (?P<text>.*))?')
_OURS = Path(__file__).parent
_TORCHS = Path(torch.__file__).parent


class Line(NamedTuple):
    place: str = ""  # the file's name and the line's number
    text: str = ""


def value_of(node: fx.Node) -> object:
    """With fake tensors and symbols."""
    return node.meta.get("example_value")


def name_of_call(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def name_of_input(placeholder: fx.Node, function: Callable[..., object]) -> str:
    """Such as `self.weight`, where Dynamo has `L['args'][0]._parameters['weight']`."""
    source = source_of(placeholder)
    for theirs, own in _names_in(function).items():
        source = source.replace(theirs, own)
    source = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", source)
    source = re.sub(r"\._(?:parameters|buffers|modules)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"^G\['\w+'\]\.", "", source)  # a module's global
    return re.sub(r"^(?:L\['kwargs'\]|G\['\w+'\]|L)\['(\w+)'\]", r"\1", source)


def _names_in(function: Callable[..., object]) -> dict[str, str]:
    """By Dynamo's expressions for them."""
    if not inspect.isfunction(function):
        return {"L['function']": "self"}
    code = function.__code__
    names = {f"L['args'][{at}]": name for at, name in enumerate(code.co_varnames[: code.co_argcount])}
    for at, name in enumerate(code.co_freevars):
        names[f"L['function'].__closure__[{at}].cell_contents"] = name
    return names


def line_of(node: fx.Node) -> Line:
    """The innermost that is the user's."""
    frames = [frame for frame in _FRAME.finditer(node.stack_trace or "") if _OURS not in Path(frame["file"]).parents]
    own = [frame for frame in frames if _TORCHS not in Path(frame["file"]).parents] or frames
    if not own:
        return Line()
    return Line(f"{Path(own[-1]['file']).name}:{own[-1]['line']}", (own[-1]["text"] or "").strip())
