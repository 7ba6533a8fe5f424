#!/usr/bin/env bash
# Lets ranks share one GPU, slowly, by making NCCL take each for a machine of its own. Open MPI starts them through it:
#
#   OMPI_MCA_orte_fork_agent=$PWD/tests/ranks/on_one_gpu.sh SLUICE_TEST_DEVICE=cuda pytest tests/ranks
export CUDA_VISIBLE_DEVICES=0,0,0,0 NCCL_HOSTID=rank$PMIX_RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo
exec "$@"
