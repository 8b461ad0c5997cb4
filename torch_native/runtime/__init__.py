"""The compiler, the disk cache, the loader and the launcher. None imports another: `kernel_cache.py` joins them."""
