"""Plans a job without running it. Only `tracing` and `gpu_timing` import PyTorch."""
