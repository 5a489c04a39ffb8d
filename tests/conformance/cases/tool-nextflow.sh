# What Nextflow sends: directives with spaces for equals signs, a name with parentheses, and an array.
cat >.command.run <<'END'
#!/bin/bash
#SBATCH -J nf-ALIGN_(1)
#SBATCH -o .command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 00:10:00
#SBATCH --mem 512M
#SBATCH -p general
#SBATCH -A root
echo >started; exec sleep 300
END
sbatch .command.run | tee reply
label A "$(cut -d' ' -f4 reply)"
wait_file started
sed '2i #SBATCH --array 0-2\n#SBATCH -H' .command.run | sbatch | tee reply
label B "$(cut -d' ' -f4 reply)"
fields job $A JobName Requeue TimeLimit NumCPUs MinMemoryNode Partition Account StdOut
queue() { squeue --noheader -o '%i %t' -t all "$@" -u root | grep -E "^($A|$B)" | sort; }
queue
queue -p general
queue -p debug
show scancel $A $B
wait_state $A CANCELLED
squeue --noheader -o '%i %t' -t all -j $A
squeue --noheader -o '%i %t' -t PD,R,CA,CF,CG,CD,F,TO,NF,S,ST,PR,BF -j $A
