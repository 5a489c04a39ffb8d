# What torchrun's launch scripts do to find their first node and start one launcher on each.
cat >job <<'END'
#!/bin/bash
scontrol show hostnames $SLURM_JOB_NODELIST
head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n1)
srun --nodes=1 --ntasks=1 -w $head printenv SLURMD_NODENAME
srun sh -c 'echo $SLURM_NNODES $SLURM_NODEID $SLURMD_NODENAME $SLURM_GPUS_ON_NODE' | sort
END
finished A -p gpu --nodes=2 --ntasks=2 --gpus-per-task=1 job
