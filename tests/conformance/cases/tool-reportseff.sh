# What reportseff asks: the list of fields, rows with a long delimiter, and the partitions' limits.
fields=JobID,JobIDRaw,State,AdminComment,AllocCPUS,Timelimit,ReqMem,NNodes,NTasks
for field in ${fields//,/ } TotalCPU Elapsed MaxRSS; do sacct --helpformat | grep -ow $field; done | paste -sd ' '
submit A -c 2 --mem=1G -t 5 --wrap true
submit B -p debug --wrap 'exit 3'
wait_acct $A $B
show sacct --parsable -n '--delimiter=^|^' --format=$fields --jobs=$A,$B
show sacct --parsable -n '--delimiter=^|^' --format=JobID,State --jobs=$A,$B --user=root --partition=debug \
    --starttime=now-1hour --endtime=now+1hour --cluster=test
show sacct --parsable -n '--delimiter=^|^' --format=JobID --jobs=$A --allusers
scontrol show partition | grep -oE '(PartitionName|MaxTime)=[^ ]*' | paste - -
