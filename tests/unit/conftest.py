import pytest

from torch_native.dispatch import native
from torch_native.runtime import kernel_cache


@pytest.fixture(autouse=True)
def nothing_is_built(monkeypatch):
    """That keeps `make quick` quick, on an empty cache too."""
    monkeypatch.setattr(native, "module", lambda: pytest.fail("a unit test asked for the C++ extension"))
    monkeypatch.setattr(kernel_cache, "artifacts", lambda *args: pytest.fail("a unit test asked for a kernel"))
