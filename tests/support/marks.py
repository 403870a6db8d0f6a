"""Marks for a case that needs a GPU, real or simulated, and for one that takes long."""

import os

import pytest
import torch

ON_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
IS_LONG = bool(os.environ.get("OFFRAMP_LONG"))
only_when_long = pytest.mark.skipif(not IS_LONG, reason="only in make test-long")
