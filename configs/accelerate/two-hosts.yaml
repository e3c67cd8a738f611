# Two hosts with four NPUs each. On the second, add: --machine_rank 1
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_NPU
num_machines: 2
num_processes: 8  # over both hosts
machine_rank: 0
main_process_ip: 192.0.2.10  # the first host
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
