from torch_native.calls import native


def pytest_addoption(parser):
    parser.addoption("--python-route", action="store_true", help="run as if there were no C++ compiler")


def pytest_configure(config):
    if config.getoption("--python-route"):
        native._missing = []
    else:
        assert native.module(), "the op tests run through the C++ extension"
