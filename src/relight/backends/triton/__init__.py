"""Triton kernels and CUDA graphs, for NVIDIA GPUs from sm_80 on. Calls only queue work; reading a result waits."""
