//! The interface between a controller and its surroundings, which the simulator replaces.

use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use muster_proto::tls::Signature;
use muster_proto::v1::{ControllerStatus, User};
use muster_raft::{Member, Runtime};
use muster_slurm::cost::Cost;
use muster_slurm::units::{RequestId, Time, Uid};

/// What a controller needs from outside, besides its log and its history store. The daemon has the
/// real implementation, and the simulator has another.
pub trait Platform: Send + Sync + 'static {
    type Runtime: Runtime;

    /// Reads the wall clock. Intervals are measured by tokio's clock instead.
    fn now(&self) -> Time;
    fn secret(&self) -> [u8; 32];
    /// Signs with this controller's key.
    fn sign(&self, statement: &[u8]) -> io::Result<Signature>;
    /// The key of users' tokens, which is the same on every controller.
    fn token_key(&self) -> [u8; 32];
    /// The seed of the key that signs the tree's checkpoints, which is the same on every controller.
    fn checkpoint_seed(&self) -> [u8; 32];
    fn probe(&self, peer: &Member) -> impl Future<Output = Option<ControllerStatus>> + Send;
    /// Asks a peer to admit this controller.
    fn rejoin(&self, peer: &Member, me: &Member) -> impl Future<Output = ()> + Send;
    /// The controllers to ask while this controller has no vote. Their ids mean nothing.
    fn seeds(&self) -> &[Member];
    /// Looks up a user and their groups in this host's name service. Returns `None` if there is no
    /// such user.
    fn look_up(&self, uid: Uid) -> impl Future<Output = io::Result<Option<User>>> + Send;
    /// The program that sends mail if the configuration names none.
    fn mailer(&self) -> Option<&str>;
    /// Whether nodes may be powered down and up, and rebooted.
    fn switches_power(&self) -> bool {
        true
    }
    /// Runs one of the site's programs, and returns its output if it succeeded. Dropping the future
    /// kills the program.
    fn run(&self, call: ProgramCall) -> impl Future<Output = io::Result<Vec<u8>>> + Send;
    /// Starts one of the site's programs that stays between calls. The simulator has none.
    fn start(&self, _call: ProgramCall) -> io::Result<Box<dyn WarmProgram>> {
        Err(io::ErrorKind::Unsupported.into())
    }
    /// How many reads may run at once.
    fn readers(&self) -> usize;
    /// Like [`Runtime::blocking`], but at low priority.
    fn background<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>>;
    fn space(&self) -> DiskSpace;
    /// Called with the cost of each piece of work in the leader's loop. `note_round` is then called
    /// with the round's total cost and its bytes.
    fn note_task(&self, _task: &LeaderWork, _cost: Cost) {}
    fn note_round(&self, _cost: Cost, _bytes: usize) {}
}

/// The space that is left on one controller's disk.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSpace {
    /// The free space beyond the reserve, if it is known.
    pub free_bytes: Option<u64>,
    pub is_on_reserve: bool,
}

/// One run of a site's program. No shell reads any part of it.
#[derive(Clone, Debug, Default)]
pub struct ProgramCall {
    pub program: String,
    pub arguments: Vec<String>,
    /// These variables and a `PATH` are the program's whole environment.
    pub variables: Vec<(&'static str, String)>,
    pub input: Vec<u8>,
    /// The most that the program may print. If this is `None`, its output is thrown away.
    pub output_bytes: Option<u64>,
    /// The configured `SlurmUser`, which may be empty.
    pub user: String,
    /// The user that founded the cluster. That user may do anything, so no program runs as that
    /// user.
    pub operator_uid: u32,
    /// Whether the program does an administrator's work. It finds Slurm's commands in its `PATH`, and
    /// keeps the controller's rights unless `user` is another user than root.
    pub is_administrative: bool,
    /// If set, `input` goes into a file, which this variable names.
    pub input_variable: Option<&'static str>,
}

/// A program that stays, and exchanges messages. Dropping it kills the program with whatever that
/// started. After an error it must be dropped.
pub trait WarmProgram: Send {
    fn is_alive(&mut self) -> bool;
    fn send(&mut self, message: Vec<u8>) -> BoxFuture<'_, io::Result<()>>;
    fn receive(&mut self, most_bytes: usize) -> BoxFuture<'_, io::Result<Bytes>>;
}

/// One piece of work in the leader's loop, as it is named in costs, stalls and panics.
#[derive(Clone, Debug)]
pub enum LeaderWork {
    Command {
        call: &'static str,
        user: Uid,
        id: Bytes,
    },
    Node(String),
    Upkeep,
    /// The scheduler and the timers.
    Scheduler,
}

impl fmt::Display for LeaderWork {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Command { call, user, id } => {
                let id = hex::encode(&id[..id.len().min(size_of::<RequestId>())]);
                write!(f, "{call} request {id} of uid {}", user.0)
            }
            Self::Node(node) => write!(f, "a report of {node}"),
            Self::Upkeep => f.write_str("the leader's own upkeep"),
            Self::Scheduler => f.write_str("the scheduler"),
        }
    }
}
