//! The files that a job sends to its nodes, and the user's programs around each task.

use crate::support::Cluster;

crate::tests! {
    Nothing: sbcast_delivers_a_large_file_whole_and_replaces_only_on_request,
    Root: sbcast_writes_as_the_owner_and_only_for_the_owner,
    Nothing: the_task_epilog_runs_after_each_task_whatever_its_end,
}

fn sbcast_delivers_a_large_file_whole_and_replaces_only_on_request() {
    let cluster = Cluster::start();
    let job = cluster.started("-N1", "");
    let sbcast = format!("sbcast -j {job}");
    cluster.sh(&format!(
        "seq 3000000 >from; chmod 750 from; touch -d @1000000 from; {sbcast} -p from to"
    ));
    assert_eq!(cluster.sh("cmp from to && stat -c '%a %Y' to"), "750 1000000");

    let again = cluster.run(&format!(": >from; {sbcast} from to"));
    assert!(again.code != 0 && again.err.contains("exists"), "{again:?}");
    assert_eq!(cluster.sh("wc -l <to"), "3000000");
    assert_eq!(cluster.sh(&format!("{sbcast} -f from to; wc -c <to; ls -A | grep -cw to")), "0\n1");
}

fn sbcast_writes_as_the_owner_and_only_for_the_owner() {
    let cluster = Cluster::start();
    let job = cluster.started("-N1", "");
    cluster.sh("echo text >from; mkdir -m 777 open; mkdir -m 755 closed");
    let into_roots = cluster.run_as(4000, &format!("sbcast -j {job} from open/a"));
    let own = |to| cluster.run_as(4000, &format!("salloc -Q -N1 sbcast from {to}")).code;
    assert_eq!([into_roots.code, own("closed/b"), own("open/c")], [1, 1, 0]);
    assert_eq!(cluster.sh("find open closed -type f -printf '%p %U\\n'"), "open/c 4000");
}

fn the_task_epilog_runs_after_each_task_whatever_its_end() {
    let cluster = Cluster::start();
    cluster.sh(r"printf '#!/bin/sh\necho $SLURM_PROCID >>after\n' >epilog; chmod +x epilog");
    let ran = cluster.run("srun -n2 --task-epilog=./epilog sh -c 'exit $SLURM_PROCID'");
    assert_eq!((ran.code, cluster.sh("sort after").as_str()), (1, "0\n1"));
}
