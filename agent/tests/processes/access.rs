//! Who may reach a step, which host answers for a node, and whose logins a job adopts.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use muster_proto::tls::{Credentials, TlsFolder};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::steps_client::StepsClient;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{AdoptRequest, Frame, Open, ProbeRequest};
use tokio::runtime::Runtime;
use tonic::Code;

use crate::client::{dial, target};
use crate::rig::{AgentRig, LOGIN, NOBODY, id, nobody, step_id, wait_until};

crate::tests! {
    Root: only_the_owner_and_root_reach_a_step,
    Nothing: an_agent_answers_under_its_own_name_alone,
    Cgroups: a_login_is_adopted_by_the_newest_job_and_dies_with_it,
}

/// Prints how an agent answers this process's user. The calls claim to be root's.
pub fn be_caller(folder: &Path, host: &str, what: &str) -> ExitCode {
    let runtime = Runtime::new().unwrap();
    let mut agent = dial(runtime.handle(), folder, host);
    let open = |step| Open { target: Some(target(step_id(step))), ..Open::default() };
    let answer = runtime.block_on(async {
        match what.split_once('=').map(|(verb, number)| (verb, number.parse().unwrap())).unwrap() {
            ("measure", step) => agent.measure(target(step_id(step))).await.map(|_| "yes".into()),
            ("attach", step) => {
                let frames = tokio_stream::once(Frame { open: Some(open(step)), ..<_>::default() });
                agent.attach(frames).await.map(|_| "yes".into())
            }
            (_, uid) => {
                let pid = Some(std::os::unix::process::parent_id());
                let reply = agent.adopt(AdoptRequest { uid, pid }).await;
                reply.map(|reply| format!("{:?} {}", reply.get_ref().job, reply.get_ref().moved))
            }
        }
    });
    println!("{}", answer.unwrap_or_else(|status| format!("{:?}", status.code())));
    ExitCode::SUCCESS
}

fn only_the_owner_and_root_reach_a_step() {
    let mut rig = AgentRig::holding();
    rig.start_login();
    let mut step = rig.step(0, &[0], "echo >ready; sleep 600");
    step.owner = Some(nobody());
    rig.launch(step);
    rig.await_file("ready");
    let answer = |uid, host, what| {
        let mut caller = Command::new("/proc/self/exe");
        caller.arg("be-caller").arg(rig.folder.path()).args([host, what]).uid(uid);
        String::from_utf8(caller.output().unwrap().stdout).unwrap()
    };
    for (host, what) in
        ["n1", LOGIN].into_iter().flat_map(|host| [(host, "attach=0"), (host, "measure=0")])
    {
        let answers = [0, NOBODY, NOBODY - 1].map(|uid| answer(uid, host, what));
        assert_eq!(answers, ["yes\n", "yes\n", "PermissionDenied\n"], "{host} {what}");
    }
    assert_eq!(answer(NOBODY, "n1", "adopt=0"), "PermissionDenied\n");
    assert_eq!(answer(0, LOGIN, "attach=7"), "NotFound\n");
}

fn an_agent_answers_under_its_own_name_alone() {
    let mut rig = AgentRig::idle();
    let address = rig.start_agent().address;
    rig.launch(rig.job(1, "echo >ready; sleep 600"));
    rig.await_file("ready");
    let credentials = |host| Credentials::load(&TlsFolder::at(rig.path(host))).unwrap();
    rig.runtime.block_on(async {
        let measure = async |caller, node| {
            let channel = credentials(caller).dial_agent(node, &address).unwrap();
            StepsClient::new(channel).measure(target(id(1))).await.map(drop).map_err(|it| it.code())
        };
        assert_eq!(measure(LOGIN, "n1").await, Ok(()));
        assert_eq!(measure(LOGIN, "N1").await, Err(Code::Unavailable));
        assert_eq!(measure("ctl", "n1").await, Err(Code::PermissionDenied));
        let mut controller = ControllerClient::new(credentials(LOGIN).dial(&address).unwrap());
        assert_eq!(
            controller.probe(ProbeRequest::default()).await.unwrap_err().code(),
            Code::Unavailable
        );
    });
}

fn a_login_is_adopted_by_the_newest_job_and_dies_with_it() {
    let rig = AgentRig::new();
    for (job, owner) in [(1, rig.user.clone()), (2, rig.user.clone()), (3, nobody())] {
        let mut launch = rig.job(job, &format!("echo >ready{job}; sleep 600"));
        launch.owner = Some(owner);
        launch.spec.as_mut().unwrap().stdout = "/dev/null".into();
        rig.launch(launch);
        rig.await_file(&format!("ready{job}"));
    }
    let script =
        r#"for uid in 12345 0; do "$0" be-caller . n1 adopt=$uid; done >answers; exec sleep 600"#;
    let mut login = Command::new("bash");
    login.args(["-c", script]).arg(std::env::current_exe().unwrap()).current_dir(&rig.folder);
    let mut login = login.spawn().unwrap();
    wait_until("two answers", || rig.read("answers").lines().count() == 2);
    assert_eq!(rig.read("answers"), "None false\nSome(2) true\n");

    let mut stranger = Command::new("sleep").arg("600").spawn().unwrap();
    let request = AdoptRequest { uid: 0, pid: Some(stranger.id()) };
    let answer = rig.runtime.block_on(rig.client("n1").adopt(request));
    stranger.kill().and_then(|()| stranger.wait()).unwrap();
    assert_eq!(answer.unwrap_err().code(), Code::Aborted);

    rig.stop(2, Cause::Cancelled);
    assert!(!login.wait().unwrap().success());
    assert!(!rig.outcome().unkillable);
}
