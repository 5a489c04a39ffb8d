#!/usr/bin/env bash
# One user's costly requests, each kind in turn, until there is a file named `stop`.
repeat() { yes "$1" | head -n "$2" | tr -d '\n'; }
held() { sbatch --parsable -H -o /dev/null "$@" --wrap true; }

paired_arrays() {
    local first
    first=$(held -a 0-999 -t1 --deadline=now+62)
    sbatch -Q -a 0-999 -d "aftercorr:$first?aftercorr$(repeat ":$first" 17000)" --wrap true
    sleep 3
}
padded_array() {
    printf '#!/bin/sh\n#SBATCH -o /dev/null -a %s0-49\n' "$(repeat 0 500000)" | sbatch -QW
}
many_wait_for_an_array() {
    local array gate
    array=$(held -a 1-50) gate=$(held)
    seq 300 | xargs -P4 -I@ sbatch -Q -d "afterok:$gate:$array" --wrap true
    scontrol release "$array"
    muster wait "$array"
}
one_waits_for_many() {
    local ids
    ids=$(seq 500 | xargs -P4 -I@ sbatch --parsable -HJ many --wrap true | sort -rn | paste -sd:)
    sbatch -Q -d "afterok:$(held),afterany:$ids" --wrap true
    scontrol update JobName=many 'ExcNodeList=n[1-65000]'
    scontrol update JobName=many Nice=-5
    scancel -n many
}
interrupted_reports() {
    sbatch -QW -a 1-20 -o /dev/null -x "n[$(repeat 4, 60000)4]" --wrap true
    for _ in {1..12}; do timeout 0.05 sreport cluster utilization start=today end=tomorrow; done
    sacct -a
}
steps() {
    local old
    old=$(held)
    sbatch -QW -n4 -o /dev/null --wrap \
        "for i in \$(seq 40); do srun -n1 --exact -x $(repeat n4, 40000)n4 sleep 0.1 & done; wait"
    muster why "$old"
    muster whatif
}
large_scripts() {
    for _ in 1 2 3; do { echo '#!/bin/sh'; head -c 3000000 /dev/urandom | base64; } | sbatch -QH; done
}
absent_tasks() {
    for _ in {1..5}; do scancel '999999999_[0-1500000:3,1-1500000:3]'; done
}
# An import of 131,072 empty jobs.
swelling_message() {
    { printf '\0\0\4\0\5\242\1\200\200\20'; repeat ab 131072 | tr ab '\n\0'; } >message
    for _ in {1..5}; do
        curl -s --http2-prior-knowledge --unix-socket "$MUSTER_DIR/run/login.sock" --data-binary @message \
            -H 'content-type: application/grpc' http://localhost/muster.v1.Client/Execute
    done
}

rounds=0
until [[ -e stop ]]; do
    {
        paired_arrays; padded_array; many_wait_for_an_array; one_waits_for_many; interrupted_reports
        steps; large_scripts; absent_tasks; swelling_message
        scancel --me
    } >/dev/null
    rounds=$((rounds + 1))
done
echo "The hostile user went through all kinds $rounds times."
