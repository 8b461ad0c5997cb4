"""The blocks of a model: the modules that `fuse_model` has captured whole, each with all that it calls."""
