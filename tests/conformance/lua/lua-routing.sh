source "${BASH_SOURCE%/*}/install.bash"
add_account physics
add_user daemon physics
wait_for yes as daemon bash -c 'sbatch --test-only --wrap true && echo yes'
keys='Partition TimeLimit Features TresPer[A-Za-z]*'
try "$keys" --wrap true
try "$keys" -Q --wrap true
try "$keys" -p debug --wrap true
try "$keys" --gres=gpu:2080ti:2 -C ib --wrap true
try "$keys" --gpus=3 -t 5 --wrap true
try "$keys" --gpus-per-task=1 -n 2 --wrap true
try Partition --gpus-per-socket=1 --sockets-per-node=1 --wrap true
try "$keys" -p gpu --wrap true
try "$keys" --gpus=5 --wrap true
try "$keys" -p debug -t 31 --wrap true
try "$keys" -w n1 -x 'n[2-3]' --wrap true
try "$keys" as daemon -p admin --wrap true
try "" -n 1 : --gpus=1 --wrap true
scancel "$(grep -x '[0-9]*' shown)"
try "" -n 1 : --gpus=5 --wrap true

# Only the script's lines and the errors, since whether a job has to wait varies.
quietly() { "$@" 2>&1 | grep -E 'goes|error|failure|^[a-z]+$'; echo "exit ${PIPESTATUS[0]}"; }
quietly srun printenv SLURM_JOB_PARTITION
quietly srun -Q printenv SLURM_JOB_PARTITION
quietly salloc printenv SLURM_JOB_PARTITION
quietly sbatch --test-only --wrap true
for command in srun salloc 'srun --test-only'; do show $command -p debug -t 31 true; done
show sbatch --test-only --gpus=5 --wrap true

label A "$(as daemon sbatch --parsable -H -p debug --wrap true)"
label B "$(as daemon sbatch --parsable -H -p general --wrap true)"
label C "$(as daemon sbatch --parsable -H -p debug -a 1-3 --wrap true)"
show as daemon scontrol update JobId="$A" Partition=gpu
show as daemon scontrol update JobId="$C" Partition=gpu
show scontrol update JobId="$A,$B" TimeLimit=20:00:00
show scontrol update JobId="${C}_2" TimeLimit=20:00:00
squeue -h -r -j "$A,$B,$C" -o '%i %P %l' | sort
