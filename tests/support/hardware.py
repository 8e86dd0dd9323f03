"""Decides where the triton back end runs: on a GPU under `make test-gpu`, and otherwise under Triton's interpreter."""

import os

ON_GPU = os.environ.get("RELIGHT_TEST_GPU") == "1"
if not ON_GPU:
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

DEVICE = "cuda:0" if ON_GPU else "cpu"
HALVES = ["float16", "bfloat16"] if ON_GPU else ["float16"]  # the interpreter can't multiply in bfloat16
# Small steps keep the interpreter quick, and a small pool lets many tests share a GPU.
TRITON = {"kernels": "triton", "device": DEVICE, "max_num_seqs": 4, "max_num_batched_tokens": 12}
TRITON |= {"kv_cache_memory_bytes": 1 << 22}
