//! A compute node speaks only for the owners of its jobs. Commands in a local cluster go through its
//! console, so these tests point them at a node's own socket.

use muster_proto::tls::Credentials;
use muster_proto::v1::steps_client::StepsClient;
use muster_proto::v1::{FilePart, Frame, Open, Target, UnitId};
use tokio_stream::StreamExt;
use tonic::Code;
use tonic::transport::Channel;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Root: a_node_speaks_for_its_jobs_owners_and_its_root_keeps_to_the_node,
    Root: a_node_reaches_no_step_of_a_user_whose_jobs_it_lacks,
    Nothing: a_host_that_reached_a_job_comes_back_without_a_leader,
}

const OWNER: u32 = 61001;
const OTHER: u32 = 61002;

/// Each hook notes that it could use its own node's agent as root.
const HOOK: &str = r#"export SLURM_CONF=$PWD/$SLURMD_NODENAME.conf
    squeue -h -j $SLURM_JOB_ID >/dev/null &&
    scontrol update JobId=$SLURM_JOB_ID AdminComment=$SLURM_SCRIPT_CONTEXT &&
    scontrol update NodeName=$SLURMD_NODENAME Comment=seen &&
    echo $SLURM_SCRIPT_CONTEXT >>hooks-$SLURM_JOB_ID"#;

/// Commands use a node's agent with `SLURM_CONF=NODE.conf`.
const POINT_AT_NODES: &str =
    "for n in n1 n2; do echo MusterSocket=$MUSTER_DIR/run/$n.sock >$n.conf; done";

fn a_node_speaks_for_its_jobs_owners_and_its_root_keeps_to_the_node() {
    let cluster =
        Cluster::with_program("Prolog", HOOK, "PrologFlags=DeferBatch\nMusterLoginNodes=ALL");
    cluster.sh(POINT_AT_NODES);
    assert_eq!(cluster.run_as(OWNER, "SLURM_CONF=n1.conf squeue").code, 0);
    let told = cluster.sh(
        "sed -i \"s|MusterLoginNodes=ALL|Epilog=$PWD/program|\" slurm.conf; muster config apply",
    );
    assert!(told.contains("only for the owners of their jobs: n[1-2]."), "{told}");
    let idle = cluster.run_as(OWNER, "SLURM_CONF=n1.conf sbatch --wrap true");
    assert!(idle.code == 1 && idle.err.contains("has no job of uid 61001"), "{idle:?}");
    let report = cluster.run_as(OWNER, "unset MUSTER_DIR; SLURM_CONF=n1.conf muster doctor").out;
    assert!(report.contains("?     nodes         not checked"), "{report}");

    let script = "export SLURM_CONF=$PWD/n1.conf; srun printenv SLURMD_NODENAME | sort
                  sbcast -f n1.conf sent && sbatch --parsable -H --wrap true; scontrol token || echo no token";
    let ran = cluster.run_as(OWNER, &format!("sbatch -W -N2 -o out -e err --wrap '{script}'"));
    assert_eq!(
        (ran.code, &*cluster.read("out")),
        (0, "n1\nn2\n2\nno token"),
        "{}",
        cluster.read("err")
    );
    assert_eq!(cluster.sh("sort hooks-1 | uniq -c | xargs"), "2 epilog_slurmd 2 prolog_slurmd");
    assert_eq!(cluster.run_as(OWNER, "SLURM_CONF=n1.conf scancel 2").code, 1);

    for command in [
        "sbatch --wrap true",
        "scontrol release 2",
        "scontrol write batch_script 2 -",
        "scontrol update NodeName=n2 State=DRAIN Reason=mine",
        "scontrol token",
        "sacctmgr -i add account mine",
        "muster log verify",
    ] {
        let ran = cluster.run(&format!("SLURM_CONF=n1.conf {command}"));
        let told = format!("{}{}", ran.out, ran.err);
        assert!(ran.code != 0 && told.contains("denied"), "{command}: {ran:?}");
    }
    assert_eq!(cluster.sh("SLURM_CONF=n1.conf squeue -h -o '%i %T'"), "2 PENDING");
}

fn from_n1_to_n2(cluster: &Cluster) -> StepsClient<Channel> {
    let n1 = Credentials::load(&cluster.local.credentials("n1")).unwrap();
    let n2 = cluster.sh("muster log show --kind node_registered --node n2 | grep -o '127[0-9.:]*'");
    StepsClient::new(n1.dial_agent("n2", &n2).unwrap())
}

fn a_node_reaches_no_step_of_a_user_whose_jobs_it_lacks() {
    let cluster = Cluster::start();
    for (uid, node) in [(OWNER, "n2"), (OTHER, "n2"), (OWNER, "n1")] {
        cluster.run_as(uid, &format!("sbatch -w {node} --wrap 'srun sleep 600'"));
    }
    wait_for("3", || cluster.run("squeue -hs -o %j | grep -c sleep").out);
    let target = |job, uid| Target {
        node: "n2".into(),
        unit: Some(UnitId { job, attempt: 0, step: Some(0) }),
        uid,
    };
    let open = |target| {
        let open = Some(Open { target: Some(target), client: 1, ..Open::default() });
        tokio_stream::once(Frame { open, ..Frame::default() }).chain(tokio_stream::pending())
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut steps = from_n1_to_n2(&cluster);
        for (job, uid) in [(1, 0), (2, 0), (2, OTHER)] {
            let part = FilePart { target: Some(target(job, uid)), ..FilePart::default() };
            let refusals = [
                steps.measure(target(job, uid)).await.unwrap_err(),
                steps.deliver(part).await.unwrap_err(),
                steps.attach(open(target(job, uid))).await.unwrap_err(),
            ];
            for refusal in refusals {
                assert!(refusal.message().starts_with("n1 is a compute node"), "{refusal}");
            }
        }
        let mut frames = steps.attach(open(target(1, OWNER))).await.unwrap().into_inner();
        assert!(frames.message().await.unwrap().unwrap().opened.is_some());

        cluster.sh("scancel 3");
        let ended = async { while let Ok(Some(_)) = frames.message().await {} };
        tokio::time::timeout(std::time::Duration::from_mins(1), ended).await.unwrap();
        assert_eq!(
            steps.measure(target(1, OWNER)).await.unwrap_err().code(),
            Code::PermissionDenied
        );
    });
}

fn a_host_that_reached_a_job_comes_back_without_a_leader() {
    let cluster = Cluster::start();
    cluster.started("-N2", "true");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let steps = runtime.block_on(async { from_n1_to_n2(&cluster) });
    let measure = |uid| {
        let unit = Some(UnitId { job: 1, attempt: 0, step: None });
        let answer =
            runtime.block_on(steps.clone().measure(Target { node: "n2".into(), unit, uid }));
        answer.map(drop).map_err(|status| status.message().to_owned())
    };
    wait_for(Ok(()), || measure(0));
    wait_for("1 0 n1", || cluster.read(cluster.local.spool("n2").join("callers")));
    ["ctl1", "ctl2", "ctl3", "n2"].into_iter().for_each(|daemon| cluster.kill(daemon));
    let _agent = cluster.daemon(
        "muster agent --credentials $MUSTER_DIR/etc/hosts/n2 --spool $MUSTER_DIR/spool/n2 \
         --socket n2.sock --listen 127.0.0.1:0",
    );
    wait_for(Ok(()), || measure(0));
    assert!(measure(OTHER).unwrap_err().starts_with("n2 cannot ask the leader"));
}
