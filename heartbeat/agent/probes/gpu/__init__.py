"""Private: faults of NVIDIA GPUs, read through NVML in a process of its own."""
