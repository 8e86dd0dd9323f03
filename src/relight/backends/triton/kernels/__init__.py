"""Each kernel, beside the function that launches it.

Triton compiles a kernel anew for an integer argument that is 1 or a multiple of 16. So every argument that changes from
step to step is listed in `do_not_specialize`, and serving never waits for the compiler.
"""
