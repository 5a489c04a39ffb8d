//! For each limit, a script that comes to it when `N` is the limit.

pub struct Case {
    pub name: &'static str,
    pub limit: u64,
    pub setup: &'static str,
    pub measured: &'static str,
}

pub const HELPERS: &str = r#"
repeat() { yes "$1" | head -n "$2" | tr -d '\n'; }
job() { printf '#!/bin/sh\n#SBATCH -o /dev/null %s\n' "$1"; }
held() { job "$1" | sbatch -QH; }
times() { seq "$1" | xargs -P4 -I@ "${@:2}"; }
add() { cat >>slurm.conf; muster config apply slurm.conf; }
history() {
    awk -v jobs="$1" -v steps="$2" 'BEGIN {
        print "JobID|JobIDRaw|UID|JobName|State|Submit|Start|End|AllocTRES|NodeList"
        for (i = 1; i <= jobs; i++) { t = 1700000000 + i; rest = "|0|old|COMPLETED|" t "|" t "|" t + 9 "|cpu=1|n1"
            print i "|" i rest
            for (s = 0; s < steps; s++) print i "." s "|" i "." s rest } }' >history
}"#;

const fn case(name: &'static str, limit: u64, setup: &'static str, measured: &'static str) -> Case {
    Case { name, limit, setup, measured }
}

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    case("A script's bytes", 4_194_000, r##"{ job; repeat '#' $N; } >big"##, "sbatch -W big"),
    case("An environment's bytes", 4_000_000, r#"for i in $(seq $((N / 100000))); do printf 'V%s=%s\0' $i $(repeat x 99990); done >variables"#,
        "job | sbatch -QH --export-file=variables"),
    case("Arguments' bytes", 2_000_000, "job >small", "ulimit -s unlimited; sbatch -QH small $(repeat 'xxxxxxxxx ' $((N / 10)))"),
    case("A name's and a comment's bytes", 1024, "", r#"held "-J $(repeat x $N) --comment $(repeat x $N)"; squeue -o %j%k"#),
    case("A path's bytes", 4096, "", r#"held "-e /$(repeat x $((N - 1)))"; scontrol show job"#),
    case("An array's index", 4_000_000, "", r#"held "-a 0-$N"; scancel 1_[0-$N:2]; scancel 1"#),
    case("`--array`'s bytes", 1_048_000, r#"job "-a $(seq -s, 1000000 3 $((1000000 + N * 3 / 8 - 3)))" >big"#, "sbatch -QH big; scancel 1"),
    case("Conditions", 20_000, r#"held "-a 1-$N"; job "-d afterany$(seq -f :1_%.0f $N | tr -d '\n')" >big"#, "sbatch -Q big; scancel 1; muster wait 2"),
    case("`aftercorr` conditions times tasks", 4_000_000, r#"A="-a 0-$((N / 8 - 1))"; for _ in {1..8}; do held "$A"; done; job "$A -d aftercorr:1:2:3:4:5:6:7:8" >big"#, "sbatch -Q big; scancel 1_[0-99]; scancel 9"),
    case("Arrays that wait by `aftercorr`", 4096, r#"held "-a 1-9"; job "-a 1-9 -d aftercorr:1" >small; times $N sbatch -Q small"#, "scancel 1_1; scancel 1"),
    case("One user's long lists, in MiB", 512, r#"held "-a 1-20000"; job "-d afterany$(seq -f :1_%.0f 20000 | tr -d '\n')" >big"#, "times $((N * 10 / 31)) sbatch -Q big"),
    case("`--constraint`'s bytes", 1023, "", r#"held "-C $(repeat 'a&' $((N / 2)))a""#),
    case("A host list's hosts", 65_532, r#"echo "NodeName=x[1-$N] State=FUTURE" | add"#, r#"held "-x x[$(seq -s, $N)]"; scontrol show job"#),
    case("Live jobs that one command changes", 100_000, r#"held "-a 1-$N"; for bit in $(seq 0 16); do
        awk -v n=$N -v b=$((1 << bit)) 'BEGIN { for (i = b; i <= n; i += 2 * b) printf "1_[%d-%d]\n", i, i + b - 1 }' >ids
        xargs -n 5000 <ids | tr ' ' , | while read -r ids; do [ -z "$ids" ] || scontrol update JobId="$ids" Comment=$bit; done; done"#, "scancel --me"),
    case("Ids in one command", 200_000, "", "ulimit -s unlimited; scancel $(seq $N)"),
    case("Ended jobs that one range names", 65_536, "history $N 0; muster import history", r#"scontrol requeue "[1-$N]" 2>&1 | grep -c "job $N$""#),
    case("Signals to one job", 4096, "job >small; echo 'trap : USR1; while :; do sleep 1; done' >>small; sbatch small; sleep 1", "times $N scancel -bs USR1 1"),
    case("Tasks of a step", 2048, "", "srun -N4 -O -n$N true"),
    case("Steps at once on a node", 1024, "", r#"salloc -Q sh -c 'for i in $(seq '$N'); do srun --overlap sleep 5 & done; wait'"#),
    case("Calls of one user at once", 1088, "", "for i in $(seq $N); do squeue & done; wait"),
    case("Nodes", 65_532, "", r#"echo "NodeName=x[1-$N]" | add; sinfo"#),
    case("Partitions, with 488 nodes each", 1023, r#"echo "NodeName=x[1-484]" | add"#, r#"seq -f 'PartitionName=p%.0f Nodes=ALL' $N | add; sinfo"#),
    case("A node's CPUs", 16_384, "", r#"echo "NodeName=x CPUs=$N RealMemory=9999999" | add; held "-w x -n $N"; scontrol show node x"#),
    case("The configuration's bytes", 16_700_000, "", r##"yes '# xxxxxxx' | head -c $N | add"##),
    case("Included files", 10_000, "mkdir d; cd d; seq $N | xargs touch", r#"seq -f "Include $PWD/d/%.0f" $N | add"#),
    case("Kinds of licence", 256, "", r#"echo "Licenses=$(seq -s, -f l%.0f:1 $N)" | add; held "-L $(seq -s, -f l%.0f $N)""#),
    case("Reservations", 1024, r#"echo "NodeName=x[1-$N]" | add"#,
        "times $N scontrol create reservation=r@ nodes=x@ users=root starttime=now+1day duration=5; scontrol show reservations"),
    case("Associations in a file", 100_000, r#"{ echo "Cluster - bench"; echo "Parent - root"; seq -f 'Account - a%.0f' $N; } >accounts"#,
        "sacctmgr -Qi load accounts; sshare"),
    case("QOS", 1023, "", "sacctmgr -Qi add qos $(seq -s, -f q%.0f $N); sacctmgr show qos"),
    case("Fields in a format", 1024, "held", r#"squeue -o "$(repeat %65536i $N)""#),
    case("An imported job's steps", 30_000, "history 1 $N", "muster import history; sacct -j 1"),
    case("Imported jobs", 1_000_000, "history $N 0", "muster import history"),
    case("Jobs in an answer", 2_000_000, "history $N 0; muster import history", "sacct -aXS 2020-01-01 -o jobid"),
    case("A step's input, in MiB", 1024, "", "head -c ${N}M /dev/zero | srun wc -c"),
];
