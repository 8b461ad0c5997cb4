"""The files of the disk cache."""

import io
import os
import tempfile
import unittest
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from torch_native.__main__ import main
from torch_native.runtime import disk_cache, entries


class Entries(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, TORCH_NATIVE_CACHE_DIR=str(self.folder)))
        self.paths = [disk_cache.entry_path(f"sm_90a-{number:032x}") for number in range(4)]
        for age, path in enumerate(self.paths):
            entries.write(path, cubin=bytes(100))
            os.utime(path, (age, age))
        self.users = self.folder / "sm_90a-notes.zip"
        self.users.write_bytes(bytes(10_000))

    def command(self, *arguments):
        with mock.patch("sys.argv", ["torch_native", "cache", *arguments]), redirect_stdout(io.StringIO()) as output:
            main()
        return output.getvalue()

    def test_the_least_recently_used_go_first(self):
        entries.read(self.paths[0], "cubin")
        entries.trim(self.folder, 2 * self.paths[0].stat().st_size)
        self.assertEqual(set(self.folder.iterdir()), {self.paths[0], self.paths[3], self.users})

    def test_the_command_shows_and_clears_only_what_is_ours(self):
        self.assertRegex(self.command(), r"(?s)of at most 1,000 MB.*kernels for sm_90a +4 ")
        self.assertIn("Deleted 4 files", self.command("--clear"))
        self.assertEqual(list(self.folder.iterdir()), [self.users])

    def test_the_command_on_a_folder_that_is_not_there(self):
        os.environ["TORCH_NATIVE_CACHE_DIR"] = str(self.folder / "none")
        self.assertIn("holds 0.0 MB", self.command())
        self.assertIn("Deleted 0 files", self.command("--clear"))

    def test_a_limit_that_is_no_number_is_named(self):
        os.environ["TORCH_NATIVE_CACHE_MB"] = "1G"
        self.assertRaisesRegex(ValueError, "TORCH_NATIVE_CACHE_MB", disk_cache.limit)
