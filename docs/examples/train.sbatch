#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
# Usage: sbatch --gpus-per-node=8 train.sbatch train.py [ARGUMENTS]

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun hangdoctor run --dir "$SLURM_SUBMIT_DIR/hangdoctor" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    "$@"
