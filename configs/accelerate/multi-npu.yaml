# Data parallel: one process and one copy of the model on each of four NPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_NPU
num_processes: 4
gpu_ids: all
main_process_port: 0  # any free port, so that jobs can share a host
mixed_precision: "no"
