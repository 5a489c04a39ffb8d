source "${BASH_SOURCE%/*}/install.bash"
for options in '' -N2 '-n4 -c3' '-N2 --ntasks-per-node=3' '-w n[1-2] --mincpus=3' '--mem=1G --exclusive' \
    '--mem-per-cpu=2G -s --no-requeue' '--ntasks-per-socket=1 --threads-per-core=1 --switches=1'; do
    set -f
    try "" $options --wrap true
    set +f
done

# run ARGS...: submit a job, and print what it gets.
run() {
    echo "$ sbatch $*"
    finished A "$@" --wrap 'echo $SLURM_JOB_NUM_NODES $SLURM_JOB_CPUS_PER_NODE ${SLURM_MEM_PER_NODE--} ${SLURM_MEM_PER_CPU--}' 2>&1
}
run -J whole
run -J packed -N2
run -J memory --mem-per-cpu=200
run -J memory --mem=200
run -J cores
run -J cores -c4
run -J cores --ntasks-per-node=2
run -J single -n4
run -J narrow -n4
run -J unlimited -N2
try "" -J narrow -N2 --wrap true | grep -v min_nodes

held B -t 5 2>/dev/null
show scontrol update JobId="$B" MinMemoryNode=1000
show scontrol update JobId="$B" NumNodes=2
show scontrol hold "$B"
fields job "$B" MinMemoryNode
