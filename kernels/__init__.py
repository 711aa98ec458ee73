"""Triton kernels. Each op has a module of its name, with the functions of `pyccr.backends.interface`."""
