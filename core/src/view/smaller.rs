//! Finds smaller requests with which a waiting job would start now, by making a trial plan for
//! each.

use muster_proto::v1::{JobSpec, Resources, gpu_request, memory};
use muster_slurm::syntax::{duration, size};
use muster_slurm::units::Minutes;

use super::builder::ViewBuilder;
use crate::facts::Job;
use crate::schedule::TrialPlans;

/// One amount of a request, which may be lowered to 1.
struct RequestAmount {
    get: fn(&JobSpec) -> Option<u64>,
    set: fn(&mut JobSpec, u64),
    option: fn(&JobSpec, u64) -> String,
}

fn asked(spec: &mut JobSpec) -> &mut Resources {
    spec.resources.get_or_insert_default()
}

const AMOUNTS: &[RequestAmount] = &[
    RequestAmount {
        get: |spec| Some(Minutes(spec.time_limit_minutes()).horizon().as_secs() / 60),
        set: |spec, minutes| spec.time_limit_minutes = Some(minutes as u32),
        option: |_, minutes| format!("--time={}", duration::padded(minutes * 60)),
    },
    RequestAmount {
        get: |spec| spec.resources.as_ref()?.min_nodes.map(u64::from),
        set: |spec, nodes| {
            asked(spec).min_nodes = Some(nodes as u32);
            asked(spec).max_nodes = Some(nodes as u32);
        },
        option: |_, nodes| format!("--nodes={nodes}"),
    },
    RequestAmount {
        get: |spec| spec.resources.as_ref()?.tasks.map(u64::from),
        set: |spec, tasks| asked(spec).tasks = Some(tasks as u32),
        option: |_, tasks| format!("--ntasks={tasks}"),
    },
    RequestAmount {
        get: |spec| spec.resources.as_ref()?.tasks_per_node.map(u64::from),
        set: |spec, tasks| asked(spec).tasks_per_node = Some(tasks as u32),
        option: |_, tasks| format!("--ntasks-per-node={tasks}"),
    },
    RequestAmount {
        get: |spec| spec.resources.as_ref()?.cpus_per_task.map(u64::from),
        set: |spec, cpus| asked(spec).cpus_per_task = Some(cpus as u32),
        option: |_, cpus| format!("--cpus-per-task={cpus}"),
    },
    RequestAmount {
        get: |spec| Some(spec.resources.as_ref()?.gpus.as_ref()?.count.into()),
        set: |spec, gpus| asked(spec).gpus.get_or_insert_default().count = gpus as u32,
        option: |spec, gpus| match spec
            .resources
            .iter()
            .flat_map(|it| &it.gpus)
            .next()
            .map(|it| it.per())
        {
            Some(gpu_request::Per::Job) => format!("--gpus={gpus}"),
            Some(gpu_request::Per::Task) => format!("--gpus-per-task={gpus}"),
            _ => format!("--gpus-per-node={gpus}"),
        },
    },
    RequestAmount {
        get: |spec| {
            let mib = spec.resources.as_ref()?.memory?.mib;
            Some(if mib == 0 { size::MOST.0 } else { mib })
        },
        set: |spec, mib| asked(spec).memory.get_or_insert_default().mib = mib,
        option: |spec, mib| match spec
            .resources
            .as_ref()
            .and_then(|it| it.memory)
            .map(|it| it.per())
        {
            Some(memory::Per::Cpu) => format!("--mem-per-cpu={mib}M"),
            Some(memory::Per::Gpu) => format!("--mem-per-gpu={mib}M"),
            _ => format!("--mem={mib}M"),
        },
    },
];

/// The options that would each start the job if lowered alone. If there are none, one way to lower
/// several together.
pub(super) fn alternatives(viewer: &ViewBuilder, job: &Job) -> Vec<String> {
    let mut state = viewer.state.clone();
    let mut trials = TrialPlans::default();
    state.advance(viewer.now);
    let mut starts = |spec: &JobSpec| {
        trials.starts(&state, |node| viewer.soft_state.responds(node), job.id(), spec)
    };
    let settings = AMOUNTS.iter().filter_map(|setting| {
        Some((setting, (setting.get)(&job.spec).filter(|value| *value > 1)?))
    });
    // An explicit option applies in every partition, so the defaults are dropped.
    let given = JobSpec { asked: None, sizings: Vec::new(), ..job.whole_spec() };
    let settings = Vec::from_iter(settings);
    let mut least = given.clone();
    settings.iter().for_each(|(setting, _)| (setting.set)(&mut least, 1));
    if starts(&job.whole_spec()) || !starts(&least) {
        return Vec::new();
    }
    let mut found = Vec::new();
    for &(setting, amount) in &settings {
        let mut spec = given.clone();
        (setting.set)(&mut spec, 1);
        if starts(&spec) {
            found.push((setting.option)(&spec, setting.highest(&spec, amount - 1, &mut starts)));
        }
    }
    if found.is_empty() {
        let lowered = settings.iter().filter_map(|&(setting, amount)| {
            let highest = setting.highest(&least, amount, &mut starts);
            (setting.set)(&mut least, highest);
            (highest < amount).then(|| (setting.option)(&least, highest))
        });
        found.push(Vec::from_iter(lowered).join(" "));
    }
    found
}

impl RequestAmount {
    /// The highest amount up to `most` with which the job is known to start. `spec` must start with
    /// an amount of 1.
    fn highest(&self, spec: &JobSpec, most: u64, mut starts: impl FnMut(&JobSpec) -> bool) -> u64 {
        let mut spec = spec.clone();
        let mut low = 1;
        let mut high = most;
        let mut tried = most;
        while low < high {
            (self.set)(&mut spec, tried);
            if starts(&spec) {
                low = tried
            } else {
                high = tried - 1
            }
            // Amounts span many powers of ten, so the search uses the geometric mean.
            tried = (u128::from(low) * u128::from(high)).isqrt().max(u128::from(low) + 1) as u64;
        }
        low
    }
}
