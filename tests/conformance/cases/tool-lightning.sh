# What PyTorch Lightning reads, and how it requeues a job or a task from inside on SIGUSR1.
cat >task <<'END'
#!/bin/bash
[[ -z $SLURM_RESTART_COUNT ]] || exit 0
trap exit TERM
trap '((SLURM_PROCID > 0)) || scontrol requeue ${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}' USR1
echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_NTASKS_PER_NODE $SLURM_NNODES $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID \
    $SLURM_NODELIST >$SLURM_JOB_NAME-$SLURM_PROCID
while :; do sleep 300 & wait; done
END
chmod +x task
submit A -J train -w n[1-2] -N2 --ntasks-per-node=2 -t 10 --signal=SIGUSR1@90 --wrap 'srun ./task'
submit B -J sweep -w n3 -a 7 -n1 -t 10 --signal=SIGUSR1@90 --wrap 'srun ./task'
for file in train-{0..3} sweep-0; do wait_file $file; cat $file; done
scancel --signal=USR1 $A $B
for job in $A $B; do
    wait_for $'REQUEUED\nCOMPLETED' sacct -XnP --duplicates -j $job -o State
    wait_for 1 squeue -h -t all -j $job -O RestartCnt:1
done
wait_for "" squeue -h -j $A,$B -t COMPLETING,RUNNING -o %i
echo requeued
