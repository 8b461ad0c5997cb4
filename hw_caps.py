"""Prints a device's caps and its occupancy table."""

import argparse
import dataclasses
import json

from tabulate import tabulate

from torch_native.hw_caps import PRESETS, HWCaps, caps

__all__ = ["PRESETS", "HWCaps", "caps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--device", help="a CUDA device, such as 0 or cuda:1 (default: the current one)")
    source.add_argument("--preset", type=str.upper, choices=PRESETS, help="a known card; needs no GPU")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    try:
        device = int(options.device) if options.device and options.device.isdigit() else options.device
        found = PRESETS[options.preset] if options.preset else caps(device)
    except (RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\nTo see a card without having it, use --preset.\n")

    facts = dataclasses.asdict(found) | {
        name: getattr(found, name) for name in ("max_warps_per_sm", "peak_bw_bytes", "architecture")
    }
    occupancy = [
        {
            "threads_per_block": threads,
            "blocks_per_sm": found.blocks_per_sm(threads),
            "occupancy": found.blocks_per_sm(threads) * threads / found.max_threads_per_sm,
            "blocks_per_wave": found.fill_blocks(threads),
        }
        for threads in (32, 64, 128, 256, 512, 768, 1024)
    ]
    if options.json:
        print(json.dumps(facts | {"occupancy": occupancy}, indent=2))
    else:
        print(tabulate(facts.items(), tablefmt="plain"), tabulate(occupancy, headers="keys"), sep="\n\n")


if __name__ == "__main__":
    main()
