"""What tuned kernels share in talking to Triton and Inductor."""
