"""The GPU as its driver reports it, so that no command has to import PyTorch to ask."""

import os
import subprocess


def first_gpu() -> tuple[str, int] | None:
    """Its name and its bytes of memory."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["--query-gpu=name,memory.total", "--format=csv,noheader,nounits", f"--id={visible}"]
    try:
        found = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=30)
        name, _, mebibytes = found.stdout.strip().rpartition(", ")
        return name, int(mebibytes) << 20
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
