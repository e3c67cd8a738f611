"""What `npu-strategy preflight` turns on in each process of a job."""
