//! For each limit, a script that comes to it when `N` is the limit.

pub struct Case {
    pub name: &'static str,
    pub limit: u64,
    /// [`SAME_CLUSTER`], or a script that prepares a new one.
    pub setup: &'static str,
    pub measured: &'static str,
}

/// Goes on with the cluster that the case before has left.
pub const SAME_CLUSTER: &str = ":";

pub const HELPERS: &str = r#"
repeat() { yes "$1" | head -n "$2" | tr -d '\n'; }
job() { printf '#!/bin/sh\n#SBATCH -o /dev/null %s\n' "$1"; }
held() { job "$1" | sbatch -QH; }
times() { seq "$1" | xargs -P4 -I@ "${@:2}"; }
as_user() { setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$@"; }
add() { cat >>slurm.conf; muster config apply slurm.conf; }
split() { # array 1 into so many jobs
    for bit in $(seq 0 16); do
        awk -v n="$1" -v b=$((1 << bit)) 'BEGIN { for (i = b; i <= n; i += 2 * b) printf "1_[%d-%d]\n", i, i + b - 1 }' |
            xargs -rn 5000 | tr ' ' , | while read -r ids; do scontrol update JobId="$ids" Comment=$bit; done
    done
}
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
    case("Live jobs that one command changes", 100_000, r#"held "-a 1-$N"; split $N"#, "scancel --me"),
    case("Mails waiting", 100_000, r#"printf '#!/bin/sh\nexec sleep 59\n' >mailer; chmod 755 mailer; echo "MailProg=$PWD/mailer" | add
        held "-a 1-$N --mail-type=ALL,ARRAY_TASKS"; split $N"#, r#"scancel --me; sdiag | grep -i "mail.* $N$""#),
    case("Ids in one command", 200_000, "", "ulimit -s unlimited; scancel $(seq $N)"),
    case("Ended jobs that one range names", 65_536, "history $N 0; muster import history", r#"scontrol requeue "[1-$N]" 2>&1 | grep -c "job $N$""#),
    case("Ended parts of an array that one command requeues", 100_000, r#"held "-a 1-$N"; split $N; scancel 1"#, "scontrol requeuehold 1"),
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
    case("Imported jobs", 2_000_000, "history $N 0", "muster import history"),
    case("Jobs in an answer", 2_000_000, SAME_CLUSTER, "sacct -aXS 2020-01-01 -o jobid"),
    case("Steps in a job", 40_000, "", r#"salloc -Q -n4 sh -c "seq $N | xargs -P4 -I@ srun --exact -n1 true"; sacct -j 1"#),
    case("PMI's store, in MiB", 256, r#"cat >rank <<'END'
        { echo 'cmd=init pmi_version=1 pmi_subversion=1'
          seq -f "cmd=put kvsname=k key=%.0f value=$(printf %01000d 0)" $1; } >&$PMI_FD &
        [ "$(head -n $(($1 + 1)) <&$PMI_FD | grep -c 'rc=0')" -gt $1 ]
END"#, "srun --mpi=pmi2 bash rank $((N * 930))"),
    case("Rows of `squeue -r`", 4_000_000, r#"held "-a 0-$N""#, "squeue -r"),
    case("Heads that one verification checks", 10_000, r#"yes "$(muster log head)" | head -n $N >heads"#, "muster log verify --head heads"),
    case("Open tokens", 10_000, "", "times $N muster token n1"),
    case("An accounts file's bytes", 67_000_000, r##"{ echo "Cluster - bench"; echo "Parent - root"; echo "Account - a"; yes '# xxxxxxx' | head -c $N; } >accounts"##,
        "sacctmgr -Qi load accounts"),
    case("A reservation's accounts", 4096, "sacctmgr -Qi add account $(seq -s, -f a%.0f $N)",
        "scontrol create reservation=r nodes=n1 accounts=$(seq -s, -f a%.0f $N) starttime=now duration=5; scontrol show reservations"),
    case("`MusterIgnore`'s entries", 4096, "", r#"echo "MusterIgnore=$(seq -s, -f Key%.0f $N)" | add"#),
    case("`Prolog` lines", 64, r#"yes Prolog=/bin/true | head -n $N | add"#, "srun true"),
    case("A node's GPUs and features", 256, "", r#"echo "GresTypes=gpu
        NodeName=x Gres=gpu:$N Features=$(seq -s, -f f%.0f $((N / 4)))" | add; scontrol show node x"#),
    case("`TaskProlog`'s output", 1_040_000, r#"printf '#!/bin/sh\nyes print xxx | head -c %s\n' $N >hook; chmod 755 hook; echo "TaskProlog=$PWD/hook" | add"#, "srun true"),
    case("A submit filter's output", 65_000, r#"printf '#!/bin/sh\ncat >/dev/null; printf %%%ss {}\n' $N >filter; chmod 755 filter; echo "SubmitFilter=$PWD/filter" | add"#, "held"),
    case("A labelled line's bytes", 65_000, "", r#"srun -n2 -l sh -c "yes \$(printf %0${N}d 0) | head -n 1000""#),
    case("One user's stored bytes, in MiB", 2048, r#"echo "MusterUserStorage=${N}M" | add"#,
        r##"for i in $(seq $((N / 4))); do { job; echo "#$i"; head -c 3000000 /dev/urandom | base64; } | as_user sbatch -QH; done"##),
    case("A step's name and options, in bytes", 65_000, "", r#"srun -J $(repeat x $((N / 254))) --cpu-bind=map_cpu:$(repeat 0, $((N / 5)))0 true 2>/dev/null"#),
    case("A step's environment on four nodes, in bytes", 4_000_000, "",
        r#"ulimit -s unlimited; for i in $(seq $((N / 100000))); do export V$i=$(repeat x 99000); done; srun -N4 true"#),
    case("Node sets", 1024, "", r#"seq -f 'NodeSet=s%.0f Nodes=n[1-4]' $N | add"#),
    case("Nested includes", 10, r#"for i in $(seq $N); do echo "Include $PWD/i$((i + 1))" >i$i; done; : >i$N"#, r#"echo "Include $PWD/i1" | add"#),
    case("Errors in a configuration", 100, "seq -f 'Wrong%.0f=1' $N >bad", "! muster config apply bad 2>/dev/null"),
    case("A group's members", 13_000_000, r#"{ cat /etc/group; printf big:x:7777:; seq -s, -f u%08.0f $N; } >group"#,
        "unshare -m sh -c 'mount --bind group /etc/group && sacct -g big'"),
    case("A step's clients", 15, "{ job; echo srun sleep 8; } | sbatch; until sstat -nj 1.0 | grep -q .; do sleep 0.1; done 2>/dev/null",
        "for _ in $(seq $N); do sattach 1.0 & done; wait"),
    case("A step's input, in MiB", 1024, "", "head -c ${N}M /dev/zero | srun wc -c"),
];
