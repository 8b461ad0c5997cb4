"""An island in the user's own words: the names of its inputs, and the lines that it comes from."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, fx

from torch_native.fusion.dynamo_private import source_of
from torch_native.fusion.islands import name_of_call, value_of

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?:    (?P<text>.*))?')
_OURS = Path(__file__).parent
_TORCHS = Path(torch.__file__).parent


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


def lines_of(graph: fx.Graph) -> list[str]:
    """Each line that computes a tensor, once. Where its text cannot be found, its calls stand for it."""
    calls: dict[tuple[str, str], list[str]] = {}
    for node in graph.nodes:
        if node.op != "placeholder" and isinstance(value_of(node), Tensor):
            calls.setdefault(_line_of(node), []).append(name_of_call(node))
    return [f"{place}  {text or ', '.join(names)}" for (place, text), names in calls.items()]


def _line_of(node: fx.Node) -> tuple[str, str]:
    """The place and the text of the innermost line that is the user's."""
    frames = [frame for frame in _FRAME.finditer(node.stack_trace or "") if _OURS not in Path(frame["file"]).parents]
    own = [frame for frame in frames if _TORCHS not in Path(frame["file"]).parents] or frames
    if not own:
        return "", ""
    return f"{Path(own[-1]['file']).name}:{own[-1]['line']}", (own[-1]["text"] or "").strip()
