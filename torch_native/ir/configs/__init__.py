"""For each body: what is compiled into one of its kernels, and the parameter block that the kernel reads."""
