//! The most that Muster accepts of anything a user supplies.

use std::time::Duration;

pub const SCRIPT_BYTES: usize = 4 << 20;
/// The size of all environment variables together.
pub const ENVIRONMENT_BYTES: usize = 4 << 20;
/// The script's arguments and the submitting command line together.
pub const INVOCATION_BYTES: usize = 4 << 20;
/// A job's name or comment, a node's reason, and any other name.
pub const NAME_BYTES: usize = 1024;
pub const PATH_BYTES: usize = 4096;
/// The text of a host list, and the hosts that it expands to.
pub const HOSTLIST_BYTES: usize = 1 << 20;
pub const HOSTLIST_HOSTS: usize = 65_536;
pub const NODE_CPUS: u32 = 16_384;
pub const NODE_GPUS: u32 = 256;
pub const PARTITIONS: usize = 1024;
/// The entries in one list of a job filter.
pub const FILTER_ENTRIES: usize = 200_000;
/// The jobs that one command changes. Clients send another for the rest.
pub const JOBS_PER_COMMAND: usize = 10_000;
/// The signals that one attempt, or one step, may be sent.
pub const SIGNALS_PER_UNIT: usize = 4096;
/// The jobs in the answer to one query.
pub const JOBS_PER_ANSWER: usize = 2_000_000;
/// The jobs that one query may have explained.
pub const JOBS_EXPLAINED: u32 = 200;
pub const STEP_NAME_BYTES: usize = 256;
/// A step's paths, bindings and other options together.
pub const TASK_OPTION_BYTES: usize = 64 << 10;
/// All of a job's `--container-` options.
pub const CONTAINER_OPTION_BYTES: usize = 32 << 10;
/// A container's name is part of a file's.
pub const CONTAINER_NAME_BYTES: usize = 200;
/// An outcome records this much of its image's name, and this many of its nodes' digests.
pub const IMAGE_NAME_BYTES: usize = 256;
pub const IMAGE_DIGESTS: usize = 8;
/// An array's indexes are below this, whatever `MaxArraySize` says.
pub const ARRAY_SIZE: u32 = 4_000_001;
/// The text of `--array` and of `--dependency`.
pub const LIST_BYTES: usize = 1 << 20;
/// The conditions of one dependency.
pub const CONDITIONS: usize = 20_000;
/// An array's `aftercorr` conditions, times its highest index.
pub const PAIRED_TASKS: u64 = 4_000_000;
/// The arrays, and parts of arrays, that wait for one job by `aftercorr`.
pub const PAIRED_JOBS: usize = 4096;
/// The [weight](crate::lists::weight) of the lists of one user's live jobs.
pub const LIVE_LIST_BYTES: usize = 512 << 20;
/// The steps that one job may run at once on a node, in addition to one for each of the job's CPUs
/// there. Further steps wait.
pub const STEPS_AT_ONCE: usize = 1024;
/// A step's environment and command, times its nodes.
pub const STEP_LAUNCH_BYTES: usize = 1 << 30;
/// The memory that one decoded message may take. Root has the larger limit below.
pub const DECODED_BYTES: usize = 32 << 20;
pub const ROOTS_DECODED_BYTES: usize = 256 << 20;
/// The kinds of licence that a cluster or a job may name, and the kinds of GRES that a node or a
/// job may name.
pub const COUNTED_KINDS: usize = 256;
pub const RESERVATIONS: usize = 1024;
/// The length of a reservation's list of users, and of its list of accounts.
pub const RESERVATION_NAMES: usize = 4096;
/// The size of an agent's description of its hardware. A larger description is ignored.
pub const HARDWARE_BYTES: usize = 64 << 10;
/// The ended jobs that one command may name.
pub const JOBS_PER_RECALL: usize = 100_000;
pub const ASSOCIATIONS: usize = 200_000;
pub const QOS_COUNT: usize = 1024;
/// An account's coordinators, the limits of an association or a QOS, and a partition's lists of names.
pub const LIST_ENTRIES: usize = 4096;
/// The mails that may wait to be sent. More are dropped.
pub const MAILS_WAITING: usize = 100_000;
/// The runs of `EpilogSlurmctld` and the records for `JobCompType` that may wait. More are dropped.
pub const PROGRAMS_WAITING: usize = 1_000_000;
/// The entries of one crontab, and its text.
pub const CRON_ENTRIES: usize = 1024;
pub const CRONTAB_BYTES: usize = 1 << 20;
/// The attachments that one command erases. Clients send another for the rest.
pub const NAMES_PER_ERASURE: usize = 50_000;
/// How much of the log may follow a command that is undone.
pub const UNDO_LOG_BYTES: usize = 1 << 30;
/// The first bytes of a request id, which the pages of one command share.
pub const COMMAND_ID_BYTES: usize = 8;
/// The heads that one verification checks.
pub const HEADS: usize = 100_000;
pub const CONTROLLERS: usize = 7;
/// The tokens that have yet to expire.
pub const OPEN_TOKENS: usize = 10_000;
pub const TOKEN_LIFETIME: Duration = Duration::from_hours(30 * 24);
/// One attempt of an imported job, with its steps.
pub const IMPORTED_JOB_BYTES: usize = 4 << 20;
/// The kinds of TRES in one import of balances.
pub const BALANCE_TRES: usize = 1024;
/// The periods that a log can close.
pub const CLOSED_PERIODS: usize = 10_000;
/// The corrections that one statement lists job by job. Any more are summed.
pub const ITEMISED_CORRECTIONS: usize = 10_000;
/// `muster credit` sends more attempts than this as several commands.
pub const CREDITS_PER_COMMAND: usize = 100;
/// The attempts in the period of one goodput report. These fit the memory that a user's reads may take.
pub const ATTEMPTS_PER_GOODPUT: usize = 4_000_000;
/// The host list that gives each of a job's tasks a node. A step's list may be any host list.
pub const TASK_NODES_BYTES: usize = 16 << 10;
/// The components of a heterogeneous job or step.
pub const COMPONENTS: usize = 128;
/// The switches or blocks of `topology.conf`, and the nodes and switches below all of them.
pub const NETWORK_GROUPS: usize = 16_384;
pub const NETWORK_MEMBERSHIPS: usize = 1 << 23;
/// The data of one PMIx fence, from all nodes together.
pub const FENCE_BYTES: usize = 256 << 20;
/// The node counts that one `--nodes` may list.
pub const NODE_COUNTS: usize = 1024;
/// The QOS that one job may choose from.
pub const QOS_CHOICES: usize = 16;
/// An `AdminComment` or a node's `Extra`, in which sites' scripts keep data.
pub const REMARK_BYTES: usize = 16 << 10;
/// The lines that `scontrol notify` may send to one attempt.
pub const MESSAGES_PER_ATTEMPT: usize = 64;
