"""Shows or clears the disk cache."""

from __future__ import annotations

from collections import defaultdict

from tabulate import tabulate

from torch_native.runtime import disk_cache, entries


def show_cache() -> None:
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for file in entries.stored(disk_cache.directory()):
        sizes[_kind(file)].append(file.size)
    used = sum(map(sum, sizes.values()))
    print(f"{disk_cache.directory()} holds {used / 1e6:,.1f} MB, of at most {disk_cache.limit() / 1e6:,.0f} MB")
    if rows := [[kind, len(own), sum(own) / 1e6] for kind, own in sorted(sizes.items())]:
        print(tabulate(rows, ["", "files", "MB"], floatfmt=".1f"))


def clear_cache() -> None:
    """Programs that are running keep the kernels that they have loaded."""
    folder = disk_cache.directory()
    files = entries.stored(folder)
    for file in files:
        file.path.unlink(missing_ok=True)
    print(f"Deleted {len(files):,} files, {sum(file.size for file in files) / 1e6:,.1f} MB, from {folder}")


def _kind(file: entries.Stored) -> str:
    if file.path.suffix != ".zip":
        return "of builds that have not finished"
    prefix, _, _ = file.path.name.partition("-")
    return f"kernels for {prefix}" if prefix.startswith("sm_") else "the C++ extension"
