# What Open OnDemand sends to submit, hold and list jobs. Its separator is the byte 0x1f, shown here as ~.
# It also asks for ExcNodes, which Slurm 22.05 does not know.
US=$'\x1f'
listed() { "$@" | tr "$US" '~'; }
format() { printf "%s:$US," "$@"; }
echo in >input
at_exit scontrol delete ReservationName=class
scontrol create reservation ReservationName=class Users=root Nodes=n4 StartTime=now Duration=60 >/dev/null
started A -w n1 -J first -t 10
label B "$(printf '#!/bin/sh\ntrue\n' | sbatch -H -D "$PWD" -J second -i input -o out -e err -p gpu -A root \
    -t 00:20:00 -a 1-3 -n 2 -d afterok:$A --qos normal --begin 2036-01-02T03:04:05 --reservation class \
    --gpus-per-node 1 --mail-user someone@example.org --mail-type BEGIN,END --no-requeue --export NONE --parsable)"
label C "$(printf '#!/bin/sh\necho $ONE$TWO$THREE\n' |
    ONE=1 TWO=2 THREE=3 sbatch -H --requeue --priority 5 --export ONE,TWO --parsable -M test | cut -d';' -f1)"
listed squeue --all --states=all --noconvert -j $A,$B -O "$(format Account JobID BatchHost MinCpus NumCPUs MinTmpDisk \
    NumNodes EndTime Dependency Feature ArrayJobID GroupName GroupID OverSubscribe Sockets JobArrayID Cores Name \
    Threads Comment ArrayTaskID TimeLimit MinMemory ReqNodes NodeList Command Contiguous QOS Partition Reason \
    StartTime StateCompact State UserName UserID Reservation SubmitTime WCKey Licenses CoreSpec Nice \
    SchedNodes SCT WorkDir tres-per-node)"
listed squeue --all --states=all --noconvert -u root -j $B -O "$(format TimeLeft TimeUsed PriorityLong)"
listed squeue --all --states=all --noconvert -j $A -O "$(format tres-alloc)" -M test
show scontrol release $C
wait_acct $C
cat slurm-$C.out
show scontrol hold $B
show scancel -M test $B
show squeue -j 799999 -O "$(format JobID)" | tail -n2
listed sacct -P --delimiter "$US" -n --units G --allocations -j $C --state CD -S now-1hour -E now+1hour \
    -o User,Group,JobId,JobName,ReqMem,AllocCPUS,ReqCPUS,Timelimit,State,MaxRSS,Partition,Submit,Start,End,ReqTRES
sacct -P -n --allocations -j $C -o Elapsed,TotalCPU | tr 0-9 0 | sed 's/\.000$//; s/|00:00:00$/|00:00/'
