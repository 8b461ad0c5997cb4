"""Device code. Only `configs` and `programs` can be imported without the CuTe DSL."""
