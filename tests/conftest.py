import os
from pathlib import Path

import pytest

from torch_native.dispatch import native


def pytest_addoption(parser):
    parser.addoption("--python-route", action="store_true", help="run as if there were no C++ compiler")


def pytest_configure(config):
    os.environ.setdefault("TORCH_NATIVE_IDLE_JOBS", "0")  # the tests keep every core busy themselves
    if config.getoption("--python-route"):
        native._is_settled = True


@pytest.fixture(autouse=True)
def extension(request):
    """The unit tests do without it."""
    if not request.config.getoption("--python-route") and request.path.parent != Path(__file__).with_name("unit"):
        assert native.wait(), "the op tests run through the C++ extension"
