//! Generates a month's work for 200 nodes in two partitions, two of which fail a fifth of their jobs.

use std::ops::Range;

use fastrand::Rng;

pub const MONTH_S: u32 = 30 * 86_400;
/// The nodes of each partition. Those of the second have GPUs.
pub const PARTITIONS: [Range<usize>; 2] = [0..128, 128..200];
pub const GPUS: u32 = 4;
pub const BAD_NODES: usize = 2;
const FAULT: f64 = 0.2;
const USERS: u32 = 60;
const LOAD: f64 = 0.75;
/// How long a job with a bug runs.
const CRASH_S: u32 = 20;

/// One job, or one task of an array. Each has whole nodes, and its fate on any node is fixed beforehand.
#[derive(Clone, Copy)]
pub struct MonthJob {
    pub user: u32,
    pub partition: usize,
    pub program: u32,
    /// The number of the job's array, or 0.
    pub array: u32,
    pub nodes: u32,
    pub submitted_s: u32,
    pub runs_s: u32,
    pub fails_anywhere: bool,
    /// For each bad node, whether the job would fail there.
    pub meets_fault: [bool; BAD_NODES],
    /// The node that the job asks for by name.
    pub pinned: Option<usize>,
}

pub struct Month {
    /// In the order of their submission.
    pub jobs: Vec<MonthJob>,
    pub bad_nodes: [usize; BAD_NODES],
}

struct Habits {
    /// How often the user submits, relative to the others.
    activity: f64,
    /// The only partition that the user submits to, if there is one.
    partition: Option<usize>,
    /// The chance that a job fails by itself, and that a whole submission has a bug.
    failure_rate: f64,
    bug_rate: f64,
}

fn log_uniform(rng: &mut Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(rng.f64())
}

impl Habits {
    /// Activity follows Zipf's law. Four users' jobs fail everywhere, always or mostly.
    fn new(rng: &mut Rng, user: u32) -> Self {
        let failure_rate = match user {
            2 | 11 => 1.0,
            5 | 17 => 0.7,
            _ => log_uniform(rng, 0.01, 0.2),
        };
        Self {
            activity: 1.0 / f64::from(user + 1),
            partition: (!user.is_multiple_of(3)).then_some(user as usize % 2),
            failure_rate,
            bug_rate: log_uniform(rng, 0.01, 0.1),
        }
    }
}

impl Month {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut nodes = Vec::from_iter(0..PARTITIONS[1].end);
        rng.shuffle(&mut nodes);
        let mut month = Self { jobs: Vec::new(), bad_nodes: [nodes[0], nodes[1]] };
        let users = Vec::from_iter((0..USERS).map(|user| Habits::new(rng, user)));
        for (partition, nodes) in PARTITIONS.iter().enumerate() {
            let is_here = |(_, it): &(u32, &Habits)| it.partition.is_none_or(|it| it == partition);
            let users = Vec::from_iter((0..).zip(&users).filter(is_here));
            let total: f64 = users.iter().map(|(_, habits)| habits.activity).sum();
            let mut work = LOAD * nodes.len() as f64 * f64::from(MONTH_S);
            while work > 0.0 {
                let mut drawn = rng.f64() * total;
                let is_drawn = |(_, habits): &&(u32, &Habits)| {
                    drawn -= habits.activity;
                    drawn < 0.0
                };
                let (user, habits) = users.iter().find(is_drawn).unwrap_or(&users[0]);
                work -= month.submit(rng, *user, habits, partition);
            }
        }
        month.frame(rng, nodes[2]);
        month.jobs.sort_by_key(|job| job.submitted_s);
        month
    }

    /// Adds one job, a loop of jobs or an array. Returns the node-seconds that they take.
    fn submit(&mut self, rng: &mut Rng, user: u32, habits: &Habits, partition: usize) -> f64 {
        let (count, array) = match rng.u32(..100) {
            0..85 => (1, 0),
            85..95 => (rng.u32(2..=12), 0),
            _ => (log_uniform(rng, 5.0, 200.0) as u32, self.jobs.len() as u32 + 1),
        };
        let is_wide = array == 0 && rng.u32(..100) < 30;
        let nodes = if is_wide { log_uniform(rng, 2.0, 33.0) as u32 } else { 1 };
        let (program, submitted_s) = (rng.u32(..4), rng.u32(..MONTH_S));
        let has_bug = rng.f64() < habits.bug_rate;
        let usual_s = log_uniform(rng, 300.0, 6.0 * 3600.0);
        let mut work = 0.0;
        for _ in 0..count {
            let runs_s = if has_bug { CRASH_S } else { (usual_s * (0.5 + rng.f64())) as u32 };
            work += f64::from(nodes * runs_s);
            self.jobs.push(MonthJob {
                user,
                partition,
                program,
                array,
                nodes,
                submitted_s,
                runs_s,
                fails_anywhere: has_bug || rng.f64() < habits.failure_rate,
                meets_fault: std::array::from_fn(|_| rng.f64() < FAULT),
                pinned: None,
            });
        }
        work
    }

    /// Adds a user who pins failing jobs to a sound node, and runs jobs that succeed on the others.
    fn frame(&mut self, rng: &mut Rng, victim: usize) {
        let partition = usize::from(PARTITIONS[1].contains(&victim));
        self.jobs.extend((0..500).map(|index| MonthJob {
            user: USERS,
            partition,
            program: 0,
            array: 0,
            nodes: 1,
            submitted_s: rng.u32(..MONTH_S),
            runs_s: CRASH_S,
            fails_anywhere: index < 100,
            meets_fault: [false; BAD_NODES],
            pinned: (index < 100).then_some(victim),
        }));
    }

    /// Whether a bad node fails the job, which runs on the nodes for which `has` holds.
    pub fn is_victim(&self, job: &MonthJob, has: impl Fn(usize) -> bool) -> bool {
        self.bad_nodes.into_iter().zip(job.meets_fault).any(|(node, meets)| meets && has(node))
    }
}

pub fn node_name(node: usize) -> String {
    format!("n{node}")
}
