"""The compiler, the disk cache, the loader and the launcher. None imports another: `kernel_cache.py` joins them.

Whatever takes seconds runs in a helper process, so a program never imports the DSL.
"""
