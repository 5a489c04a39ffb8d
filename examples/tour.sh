#!/usr/bin/env bash
# A tour of Muster: real jobs carry on while the leading controller is killed.
# Run it with: muster up --run examples/tour.sh
set -euo pipefail

say() { printf '\n%s\n' "$*"; }
show() {
    echo "\$ $*"
    "$@"
}

mkdir -p "$MUSTER_DIR/tour"
cd "$MUSTER_DIR/tour"
cat >job.sh <<'END'
#!/bin/sh
#SBATCH --time=5 --mem=50M
sleep 2
echo "job $SLURM_JOB_ID ran on $SLURMD_NODENAME, and exits with $1"
exit "$1"
END

say "Three controllers keep one log. One of them leads."
show muster status

say "Submit three jobs. The last will fail, on purpose."
jobs=()
for code in 0 0 3; do
    jobs+=("$(sbatch --parsable --job-name="exit-$code" job.sh "$code")")
done
show squeue

leader=$(muster leader)
say "Kill the leader, $leader, while they run. The next command waits for the election, and succeeds."
show kill -9 "$(cat "$MUSTER_DIR/pid/$leader")"
TIMEFORMAT='That took %R seconds.'
time jobs+=("$(sbatch --parsable --job-name=afterwards job.sh 0)")
show muster status

say "Wait for the jobs. None was lost, and each has its own exit code."
ids=$(IFS=, && echo "${jobs[*]}")
while [[ $(squeue --noheader --jobs="$ids") ]]; do sleep 0.2; done
show sacct -X --jobs="$ids" --format=JobID,JobName,State,ExitCode,Elapsed,NodeList
show cat "slurm-${jobs[0]}.out"

say "Bring $leader back. It catches up from the others."
show muster up
show muster status

say "The cluster is still running. To use it, and then to stop it:"
printf '    source %q\n' "$MUSTER_DIR/env"
echo "    sbatch --wrap 'echo hello'; squeue; sacct"
echo "    muster down"
