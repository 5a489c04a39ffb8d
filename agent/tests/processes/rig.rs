//! A node called `n1`, a login host and two controllers, in a temporary folder.

use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_proto::tls::{Authority, Credentials, Identity, Role, TlsFolder};
use muster_proto::v1::client_client::ClientClient;
use muster_proto::v1::*;
use nix::unistd::{getegid, geteuid};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::transport::Channel;

use crate::client::{StepViewer, dial};
use crate::controller::{MockController, MockRole, MockSession};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const UNLIMITED: u32 = u32::MAX;
pub const LOGIN: &str = "login";
pub const NOBODY: u32 = 65_534;

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Returns a path that is too long for a socket's address.
pub fn socket(folder: &Path, host: &str) -> PathBuf {
    folder.join("long".repeat(40)).join(format!("{host}.sock"))
}

pub fn be_agent(folder: &Path, host: &str, addresses: &[&str]) -> ExitCode {
    let named = |(address, number): (&&str, _)| format!("ctl{number}={address}").parse().unwrap();
    let credentials = TlsFolder::at(folder.join(host));
    credentials.keep_controllers(&Vec::from_iter(addresses.iter().zip(1..).map(named))).unwrap();
    let options = muster_agent::AgentOptions {
        credentials,
        cgroup: None,
        commands: vec!["scontrol"],
        stops_jobs: std::env::var_os("STOPS_JOBS").is_some(),
        socket: socket(folder, host),
        spool: (host != LOGIN).then(|| folder.join("spool")),
        listen: "127.0.0.1:0".into(),
        slurm_conf: Some("/etc/example.conf".into()),
    };
    let result = muster_agent::run(options, async {}).inspect_err(|error| eprintln!("{error:#}"));
    result.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

pub fn id(job: u64) -> UnitId {
    UnitId { job, attempt: 0, step: None }
}

/// Every step in these tests belongs to job 1.
pub fn step_id(step: u32) -> UnitId {
    UnitId { step: Some(step), ..id(1) }
}

pub struct AgentRig {
    pub controllers: [MockController; 2],
    pub runtime: Runtime,
    /// Whom the agent and, unless a test says otherwise, its jobs run as.
    pub user: User,
    pub agent: Option<Child>,
    login: Option<Child>,
    session: Option<MockSession>,
    sessions: mpsc::Receiver<MockSession>,
    pub folder: TempDir,
}

impl AgentRig {
    pub fn new() -> Self {
        Self::idle().started()
    }

    /// Starts a rig in which job 1 holds the node, ready for steps.
    pub fn holding() -> Self {
        let rig = Self::new();
        rig.launch(rig.allocation());
        rig
    }

    /// Under root, the agent runs as nobody, and so has no cgroups.
    pub fn unprivileged() -> Self {
        let mut rig = Self::idle();
        if geteuid().is_root() {
            rig.user = nobody();
            for entry in fs::read_dir(rig.path("n1")).unwrap() {
                chown(entry.unwrap().path(), Some(NOBODY), None).unwrap();
            }
            chown(rig.path("n1"), Some(NOBODY), None).unwrap();
        }
        rig.started()
    }

    /// Makes a rig without starting its agent.
    pub fn idle() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let authority = Authority::generate().unwrap();
        for (host, role) in [("n1", Role::Agent), (LOGIN, Role::Agent), ("ctl", Role::Controller)] {
            let identity = Identity::founder(host, role);
            let home = TlsFolder::at(folder.path().join(host));
            authority.issue(&identity, Duration::from_hours(1), &home).unwrap();
        }
        let credentials = Credentials::load(&TlsFolder::at(folder.path().join("ctl"))).unwrap();
        let runtime = Runtime::new().unwrap();
        let (opened, sessions) = mpsc::channel();
        let controllers = runtime.block_on(async {
            [MockRole::Leading { term: 1 }, MockRole::Following]
                .map(|role| MockController::start(&credentials, role, opened.clone()))
        });
        let uid = geteuid().as_raw();
        let gid = getegid().as_raw();
        let user =
            User { uid, gid, name: "tester".into(), group: "testers".into(), ..User::default() };
        Self {
            controllers,
            runtime,
            user,
            agent: None,
            login: None,
            session: None,
            sessions,
            folder,
        }
    }

    fn started(mut self) -> Self {
        self.start_agent();
        self
    }

    /// `program` is this binary, or something that runs it.
    pub fn agent_command(&self, program: Command) -> Command {
        self.command_for("n1", program)
    }

    fn command_for(&self, host: &str, mut program: Command) -> Command {
        program.arg("be-agent").arg(self.folder.path()).arg(host);
        program.args(self.controllers.iter().map(|controller| &controller.address));
        if self.user.uid != geteuid().as_raw() {
            program.uid(self.user.uid).gid(self.user.gid);
        }
        program
    }

    pub fn start_agent(&mut self) -> Hello {
        self.start_agent_by(Command::new("/proc/self/exe"))
    }

    pub fn start_agent_by(&mut self, program: Command) -> Hello {
        self.agent = Some(self.agent_command(program).spawn().unwrap());
        self.next_session()
    }

    pub fn next_session(&mut self) -> Hello {
        self.session.insert(self.sessions.recv_timeout(PATIENCE).unwrap()).hello.clone()
    }

    /// Ends the session, as a leader does when the configuration changes.
    pub fn hang_up(&self) {
        let ending = tonic::Status::unavailable("the configuration has changed");
        self.session.as_ref().unwrap().orders.send(Err(ending)).unwrap();
    }

    pub fn kill_agent(&mut self) {
        kill(&mut self.agent);
    }

    /// Kills the login host's agent first, if it has one.
    pub fn start_login(&mut self) {
        kill(&mut self.login);
        self.login = Some(self.command_for(LOGIN, Command::new("/proc/self/exe")).spawn().unwrap());
        let mut client = self.client(LOGIN);
        let mut answers =
            || self.runtime.block_on(client.controllers(ControllersRequest {})).is_ok();
        wait_until("the login agent", &mut answers);
    }

    pub fn client(&self, host: &str) -> ClientClient<Channel> {
        dial(self.runtime.handle(), self.folder.path(), host)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Waits for a job to have written at least a line to a file.
    pub fn await_file(&self, name: &str) -> String {
        wait_until(name, || self.read(name).ends_with('\n'));
        self.read(name).trim().into()
    }

    /// Whether the process whose pid a job wrote to `file` still runs.
    pub fn is_alive(&self, file: &str) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.await_file(file)));
        stat.is_ok_and(|stat| !stat.contains(") Z "))
    }

    /// A job that runs `script` under bash in the rig's folder, with its output in `out`.
    pub fn job(&self, job: u64, script: &str) -> Launch {
        let work_dir = self.folder.path().as_os_str().as_bytes().to_vec().into();
        let share = Share { node: "n1".into(), cpus: vec![0], tasks: 1, ..Share::default() };
        let variables = vec!["PATH=/usr/bin:/bin".into()];
        Launch {
            unit: Some(id(job)),
            owner: Some(self.user.clone()),
            spec: Some(JobSpec { work_dir, stdout: "out".into(), ..JobSpec::default() }),
            allocation: Some(Allocation {
                partition: "main".into(),
                shares: vec![share],
                charge: None,
            }),
            payload: Some(Payload {
                script: format!("#!/bin/bash\n{script}\n").into(),
                environment: Some(Environment { variables, umask: 0o022, ..<_>::default() }),
                invocation: None,
            }),
            cluster_name: "test".into(),
            kill_wait_s: 600,
            unkillable_timeout_s: 60,
            site: Some(Site {
                node: Some(NodeConfig { cpus: 1, ..<_>::default() }),
                ..<_>::default()
            }),
            ..Launch::default()
        }
    }

    /// Job 1, with no script.
    pub fn allocation(&self) -> Launch {
        Launch { payload: None, ..self.job(1, "") }
    }

    /// A step whose tasks run `script` under bash in the rig's folder.
    pub fn step(&self, id: u32, ranks: &[u32], script: &str) -> Launch {
        let mut launch = Launch { unit: Some(step_id(id)), ..self.job(1, "") };
        let tasks = TaskOptions { work_dir: launch.spec().work_dir.clone(), ..<_>::default() };
        let spec = Some(StepSpec { tasks: Some(tasks), ..StepSpec::default() });
        let shares = vec![StepShare {
            share: Some(launch.share().clone()),
            ranks: ranks.into(),
            spare_cpus: 0,
        }];
        launch.step = Some(StepView { id, spec, shares, ..StepView::default() });
        *launch.arguments() = vec!["bash".into(), "-c".into(), script.to_owned().into()];
        launch
    }

    pub fn run_step(&self, launch: Launch) -> (StepViewer, Outcome) {
        let srun = StepViewer::new(self, "n1", launch.step.as_ref().unwrap().id, true);
        self.launch(launch);
        (srun.finish(), self.outcome())
    }

    pub fn order(&self, kind: order::Kind) {
        let session = self.session.as_ref().unwrap();
        session.orders.send(Ok(Order { term: session.term, kind: Some(kind) })).unwrap();
    }

    pub fn launch(&self, launch: Launch) {
        self.order(order::Kind::Launch(Box::new(launch)));
    }

    pub fn stop(&self, job: u64, cause: stop::Cause) {
        self.stop_unit(id(job), cause);
    }

    pub fn preempt(&self, job: u64, by_job: u64) {
        let stop = Some(Stop { cause: stop::Cause::Preempted.into(), by_job, ..Stop::default() });
        self.order(order::Kind::Stop(StopOrder { unit: Some(id(job)), stop }));
    }

    pub fn stop_unit(&self, unit: UnitId, cause: stop::Cause) {
        let stop = Some(Stop { cause: cause.into(), ..Stop::default() });
        self.order(order::Kind::Stop(StopOrder { unit: Some(unit), stop }));
    }

    pub fn signal(&self, job: u64, serial: u32, number: i32, scope: signal::Scope) {
        self.signal_unit(id(job), serial, number, scope);
    }

    pub fn signal_unit(&self, unit: UnitId, serial: u32, number: i32, scope: signal::Scope) {
        let signal = Some(Signal { number: number as u32, scope: scope.into() });
        self.order(order::Kind::Signal(SignalOrder {
            message: String::new(),
            unit: Some(unit),
            serial,
            signal,
        }));
    }

    pub fn terms(&self, unit: UnitId, serial: u32, time_limit_minutes: u32, suspended: bool) {
        self.order(order::Kind::Terms(Terms {
            unit: Some(unit),
            serial,
            time_limit_minutes,
            suspended,
            frozen_ms: 0,
        }));
    }

    pub fn troubles(&self) -> &mpsc::Receiver<String> {
        &self.session.as_ref().unwrap().troubles
    }

    pub fn ended(&self) -> Ended {
        self.session.as_ref().unwrap().ends.recv_timeout(PATIENCE).unwrap()
    }

    pub fn outcome(&self) -> Outcome {
        self.ended().outcome.unwrap()
    }

    /// The outcome of an attempt that may have ended before the agent said `hello`.
    pub fn outcome_after(&self, hello: Hello) -> Outcome {
        hello.ended.into_iter().find_map(|it| it.outcome).unwrap_or_else(|| self.outcome())
    }

    pub fn run(&self, launch: Launch) -> Outcome {
        self.launch(launch);
        self.outcome()
    }
}

impl Drop for AgentRig {
    fn drop(&mut self) {
        self.kill_agent();
        kill(&mut self.login);
        let ended = muster_agent::end_all(&self.path("spool"));
        assert!(ended.is_ok() || std::thread::panicking(), "{ended:?}");
    }
}

fn kill(agent: &mut Option<Child>) {
    if let Some(mut agent) = agent.take() {
        agent.kill().unwrap();
        agent.wait().unwrap();
    }
}

pub fn nobody() -> User {
    User {
        uid: NOBODY,
        gid: NOBODY,
        name: "nobody".into(),
        group: "nogroup".into(),
        ..User::default()
    }
}

/// An outcome's kind, exit code and signal.
pub fn status(outcome: &Outcome) -> (outcome::Kind, u32, u32) {
    (outcome.kind(), outcome.exit_code, outcome.signal)
}

/// The parts of a launch that tests change.
pub trait LaunchParts {
    fn spec(&mut self) -> &mut JobSpec;
    fn site(&mut self) -> &mut Site;
    fn share(&mut self) -> &mut Share;
    fn environment(&mut self) -> &mut Environment;
    fn arguments(&mut self) -> &mut Vec<Bytes>;
    fn step_spec(&mut self) -> &mut StepSpec;
    fn step_share(&mut self) -> &mut Share;
    fn tasks(&mut self) -> &mut TaskOptions;
}

impl LaunchParts for Launch {
    fn spec(&mut self) -> &mut JobSpec {
        self.spec.as_mut().unwrap()
    }

    fn site(&mut self) -> &mut Site {
        self.site.as_mut().unwrap()
    }

    fn share(&mut self) -> &mut Share {
        &mut self.allocation.as_mut().unwrap().shares[0]
    }

    fn environment(&mut self) -> &mut Environment {
        self.payload.as_mut().unwrap().environment.as_mut().unwrap()
    }

    fn arguments(&mut self) -> &mut Vec<Bytes> {
        &mut self.payload.as_mut().unwrap().invocation.get_or_insert_default().arguments
    }

    fn step_spec(&mut self) -> &mut StepSpec {
        self.step.as_mut().unwrap().spec.as_mut().unwrap()
    }

    fn step_share(&mut self) -> &mut Share {
        self.step.as_mut().unwrap().shares[0].share.as_mut().unwrap()
    }

    fn tasks(&mut self) -> &mut TaskOptions {
        self.step_spec().tasks.as_mut().unwrap()
    }
}
