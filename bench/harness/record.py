"""The results file: a section for each suite or table, which says where and how it was measured."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import torch_native
from bench.report.summary import NAMES
from torch_native.dispatch import native
from torch_native.dispatch.cards import present_caps

PACKAGES = {"quack": "quack-kernels", "liger": "liger-kernel"}


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(command, description=description)
    parser.add_argument("--json", type=Path, help="write the results here; its other sections are kept")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    parser.set_defaults(command=command)
    return parser


def require_gpu() -> None:
    if not present_caps():
        sys.exit("The benchmarks need an SM90+ GPU.")


def require_steady_state() -> None:
    """For timings that start-up is no part of. The extension is loaded, and no kernel compiles beside them."""
    require_gpu()
    os.environ["TORCH_NATIVE_IDLE_JOBS"] = "0"
    native.wait()


def first_card(sections: dict[str, Any]) -> str:
    """The card that a file is about. Another card's sections are named after it, so that they replace none."""
    return str(next(iter(sections.values()))["card"])


def save(options: argparse.Namespace, section: str, **content: Any) -> None:
    if not options.json:
        return
    sections = json.loads(options.json.read_text()) if options.json.exists() else {}
    card = torch_native.caps().name
    if sections and card != first_card(sections):
        section += f" on {card}"
    versions = {"torch": torch.__version__, "CuTe DSL": metadata.version("nvidia-cutlass-dsl")}
    versions |= {
        NAMES[peer]: metadata.version(PACKAGES[peer]) for peer in getattr(options, "peers", ()) if peer in PACKAGES
    }
    sections[section] = {
        "card": card,
        "versions": versions,
        "commit": options.commit or subprocess.getoutput("git describe --always --dirty 2>/dev/null"),
        "command": f"{options.command} {shlex.join(sys.argv[1:])}",
        **content,
    }
    options.json.write_text(json.dumps(sections) + "\n")
