"""With no command, shows a small model stock and enabled, and a fused function."""

from __future__ import annotations

import argparse
import os

from torch_native.commands.cache import clear_cache, show_cache
from torch_native.commands.demo import demo
from torch_native.commands.precompile import DTYPES, precompile_ops, precompile_script
from torch_native.dispatch.declaration import OPS


def main() -> None:
    parser = argparse.ArgumentParser("python -m torch_native", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    cache = commands.add_parser("cache", help="show or clear the disk cache")
    cache.add_argument("--clear", action="store_true", help="delete every entry")
    _add_precompile(commands.add_parser("precompile", help="fill the disk cache"))
    options = parser.parse_args()
    if options.command is None:
        demo()
    elif options.command == "precompile" and options.script is not None:
        if not options.script or not os.path.isfile(options.script[0]):
            parser.error("--script needs a Python file")
        precompile_script(options.script, options.jobs)
    else:
        try:
            _run(options)
        except (ValueError, OSError) as error:
            parser.exit(1, f"{error}\n")


def _run(options: argparse.Namespace) -> None:
    if options.command == "precompile":
        precompile_ops(options.ops, options.dtypes, options.arch, options.jobs)
    elif options.clear:
        clear_cache()
    else:
        show_cache()


def _add_precompile(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--ops", nargs="+", choices=OPS, default=["sum", "mean", "cat"], metavar="OP", help=f"out of {', '.join(OPS)}"
    )
    command.add_argument(
        "--dtypes",
        nargs="+",
        choices=DTYPES,
        default=["bfloat16", "float32"],
        metavar="DTYPE",
        help=f"out of {', '.join(DTYPES)}",
    )
    command.add_argument("--arch", help="such as sm_100a (default: that of the GPU, or sm_90a if there is none)")
    command.add_argument("--jobs", type=int, help="processes that compile (default: what cores and memory allow)")
    command.add_argument(
        "--script",
        nargs=argparse.REMAINDER,
        help="in place of ops: run this file and its arguments, and compile its needs",
    )


if __name__ == "__main__":
    main()
