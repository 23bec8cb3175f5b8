"""Importing this hides the machine's GPUs, so that `device="auto"` means the CPU, as the tests assume.

With RELRECALL_TEST_GPU=1 they stay, for the tests of `test_devices.py` that compare one with the CPU.
"""

import os

import torch

if not os.environ.get("RELRECALL_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA reads it when first used, in subprocesses too
    torch.mps.is_available = lambda: False  # MPS has no such variable
