//! Runs Slurm's commands. Every command line that a shadow uses is here, and each only reads.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use muster_client::runtime;
use muster_client::visible::visible;
use muster_slurm::units::{JobId, Time};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_mins(10);
const OUTPUT_BYTES: u64 = 1 << 30;
/// The variables with which a user changes what the commands print, or which cluster they ask.
const USERS_VARIABLES: [&str; 5] =
    ["SACCT_", "SACCTMGR_", "SCONTROL_", "SQUEUE_", "SLURM_CLUSTERS"];

const ACCOUNTING_FIELDS: &str = "JobID,JobIDRaw,User,UID,Group,GID,Account,Partition,QOS,Priority,\
    State,ExitCode,Submit,Eligible,Start,End,Suspended,Timelimit,NodeList,AllocTRES,ReqTRES,NTasks,\
    UserCPU,SystemCPU,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,Reservation,WCKey,Constraints,Comment,\
    WorkDir,JobName";
const ENDED_STATES: &str = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,RV,TO";
/// Each field of `squeue`, with its heading. That is the name of the same field in `sacct`, if there is one.
const QUEUE_FIELDS: [(&str, &str); 27] = [
    ("JobArrayID", "JobID"),
    ("JobID", "JobIDRaw"),
    ("UserName", "User"),
    ("UserID", "UID"),
    ("GroupName", "Group"),
    ("GroupID", "GID"),
    ("Account", "Account"),
    ("Partition", "Partition"),
    ("QOS", "QOS"),
    ("PriorityLong", "Priority"),
    ("State", "State"),
    ("Reason", "Reason"),
    ("SubmitTime", "Submit"),
    ("EligibleTime", "Eligible"),
    ("StartTime", "Start"),
    ("EndTime", "End"),
    ("TimeLimit", "Timelimit"),
    ("NodeList", "NodeList"),
    ("tres-alloc", "AllocTRES"),
    ("OverSubscribe", "OverSubscribe"),
    ("BatchFlag", "BatchFlag"),
    ("Dependency", "Dependency"),
    ("Reservation", "Reservation"),
    ("Feature", "Constraints"),
    ("Comment", "Comment"),
    ("WorkDir", "WorkDir"),
    ("Name", "JobName"),
];
/// The settings of an association, by names that `sacctmgr` takes both in a format and in a dump.
pub const ASSOCIATION_SETTINGS: [&str; 16] = [
    "Fairshare",
    "Priority",
    "QOS",
    "DefaultQOS",
    "GrpJobs",
    "GrpSubmitJobs",
    "GrpTRES",
    "GrpTRESMins",
    "GrpTRESRunMins",
    "GrpWall",
    "MaxJobs",
    "MaxSubmitJobs",
    "MaxTRESPerJob",
    "MaxTRESPerNode",
    "MaxTRESMinsPerJob",
    "MaxWall",
];

/// Which jobs `sacct` is asked for.
pub enum AccountingQuery<'a> {
    EndedBetween(Time, Time),
    /// Those that were eligible or ran at some time in the period.
    AliveBetween(Time, Time),
    Named(&'a [JobId]),
}

pub struct SlurmCommands {
    /// Without a folder, the commands are found by `PATH`.
    pub folder: Option<PathBuf>,
}

impl SlurmCommands {
    pub fn config(&self) -> Result<String> {
        self.run("scontrol", &["show", "config"])
    }

    /// One line for each node, partition or reservation.
    pub fn records(&self, kind: &str) -> Result<String> {
        self.run("scontrol", &["--all", "--oneliner", "show", kind])
    }

    pub fn qos(&self) -> Result<String> {
        self.run("sacctmgr", &["--readonly", "-P", "show", "qos"])
    }

    /// Each line has a user and their default account.
    pub fn users(&self) -> Result<String> {
        self.run("sacctmgr", &["--readonly", "-nP", "show", "user", "format=User,DefaultAccount"])
    }

    /// Each line has an account, its parent, a user, a partition, and [`ASSOCIATION_SETTINGS`] with what is
    /// inherited.
    pub fn associations(&self, cluster: &str) -> Result<String> {
        let cluster = format!("cluster={cluster}");
        let settings = ASSOCIATION_SETTINGS.join(",");
        let format = format!("format=Account,ParentName,User,Partition,{settings}");
        self.run("sacctmgr", &["--readonly", "-nP", "show", "assoc", &cluster, &format])
    }

    /// Every job that slurmctld has, as a table like that of `sacct --parsable`.
    pub fn queue(&self) -> Result<String> {
        let delimiter = delimiter();
        let format = QUEUE_FIELDS.map(|(field, _)| format!("{field}:{delimiter}")).join(",");
        let heading = QUEUE_FIELDS.map(|(_, heading)| format!("{heading}{delimiter}")).concat();
        let options = ["--all", "--noheader", "--noconvert", "--states=all", "-O", &format];
        Ok(heading + "\n" + &self.run("squeue", &options)?)
    }

    pub fn accounting(&self, query: AccountingQuery) -> Result<String> {
        let between = |from: Time, to: Time| {
            vec![format!("--starttime={}", local(from)), format!("--endtime={}", local(to))]
        };
        let mut options = match query {
            AccountingQuery::EndedBetween(from, to) => {
                [between(from, to), vec![format!("--state={ENDED_STATES}")]].concat()
            }
            AccountingQuery::AliveBetween(from, to) => between(from, to),
            AccountingQuery::Named(ids) => {
                let ids = Vec::from_iter(ids.iter().map(JobId::to_string));
                vec![format!("--jobs={}", ids.join(","))]
            }
        };
        options.push(format!("--delimiter={}", delimiter()));
        options.extend(["-aDp", "--noconvert", "-o", ACCOUNTING_FIELDS].map(String::from));
        self.run("sacct", &Vec::from_iter(options.iter().map(String::as_str)))
    }

    fn run(&self, name: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(self.folder.clone().unwrap_or_default().join(name));
        for (variable, _) in std::env::vars_os() {
            if USERS_VARIABLES.iter().any(|start| variable.to_string_lossy().starts_with(start)) {
                command.env_remove(variable);
            }
        }
        // A length of 0 keeps a long list of an array's tasks whole.
        command.envs([("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0"), ("TZ", "UTC")]);
        command.args(arguments).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let late = |_| anyhow!("it gave no answer in {} s", TIMEOUT.as_secs());
        let bounded = async { tokio::time::timeout(TIMEOUT, output(command)).await.map_err(late)? };
        runtime()?.block_on(bounded).with_context(|| format!("{name} failed"))
    }
}

async fn output(mut command: Command) -> Result<String> {
    let mut child = command.spawn()?;
    let (out, err) = tokio::try_join!(text(child.stdout.take()), text(child.stderr.take()))?;
    let status = child.wait().await?;
    // `scontrol` prints some of its errors on standard output.
    let last = err.lines().last().or(out.lines().last()).unwrap_or("no message");
    ensure!(status.success(), "{:.200} ({status})", visible(last.as_bytes()).to_string());
    Ok(out)
}

async fn text(pipe: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    pipe.context("it has no pipe")?.take(OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    ensure!((bytes.len() as u64) < OUTPUT_BYTES, "it printed {} MiB or more", OUTPUT_BYTES >> 20);
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Slurm escapes nothing in names and paths, so fields are separated by a text that nobody can foresee.
fn delimiter() -> String {
    format!("<{}>", fastrand::u32(..))
}

/// A time as the commands read it, which run in UTC.
fn local(time: Time) -> String {
    muster_slurm::syntax::moment::format(time, &jiff::tz::TimeZone::UTC)
}
