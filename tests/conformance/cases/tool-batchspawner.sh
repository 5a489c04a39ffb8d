# What JupyterHub's batchspawner sends: a login environment with a few variables, and a poll for the host.
label A "$(PORT=8888 TOKEN=secret OTHER=no sbatch --parsable -w n2 <<END
#!/bin/bash
#SBATCH --output=$PWD/spawner_%j.log
#SBATCH --job-name=spawner-jupyterhub
#SBATCH --chdir=$PWD
#SBATCH --export=PORT,TOKEN,PATH
#SBATCH --get-user-env=L
srun sh -c 'echo "\$PORT \$TOKEN \${OTHER-unset}" >seen; exec sleep 300'
END
)"
wait_file seen
cat seen
show squeue -h -j $A -o '%T %B'
held B
show squeue -h -j $B -o '%T %B'
show scancel $A
wait_done $A
show squeue -h -j $A -o '%T %B'
show squeue -h -j 799999 -o '%T %B'
