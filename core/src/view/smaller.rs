//! Finds smaller requests with which a waiting job would start now, by asking the planner about each.

use muster_proto::v1::{JobSpec, Resources, gpu_request, memory};
use muster_slurm::syntax::{duration, size};
use muster_slurm::units::Minutes;

use super::Viewer;
use crate::schedule::Trials;
use crate::state::Job;

/// One amount of a request, which may be lowered to 1.
struct Knob {
    get: fn(&JobSpec) -> Option<u64>,
    set: fn(&mut JobSpec, u64),
    option: fn(&JobSpec, u64) -> String,
}

fn asked(spec: &mut JobSpec) -> &mut Resources {
    spec.resources.get_or_insert_default()
}

const KNOBS: &[Knob] = &[
    Knob {
        get: |spec| Some(Minutes(spec.time_limit_minutes()).horizon().as_secs() / 60),
        set: |spec, minutes| spec.time_limit_minutes = Some(minutes as u32),
        option: |_, minutes| format!("--time={}", duration::padded(minutes * 60)),
    },
    Knob {
        get: |spec| spec.resources.as_ref()?.min_nodes.map(u64::from),
        set: |spec, nodes| {
            (asked(spec).min_nodes, asked(spec).max_nodes) =
                (Some(nodes as u32), Some(nodes as u32))
        },
        option: |_, nodes| format!("--nodes={nodes}"),
    },
    Knob {
        get: |spec| spec.resources.as_ref()?.tasks.map(u64::from),
        set: |spec, tasks| asked(spec).tasks = Some(tasks as u32),
        option: |_, tasks| format!("--ntasks={tasks}"),
    },
    Knob {
        get: |spec| spec.resources.as_ref()?.tasks_per_node.map(u64::from),
        set: |spec, tasks| asked(spec).tasks_per_node = Some(tasks as u32),
        option: |_, tasks| format!("--ntasks-per-node={tasks}"),
    },
    Knob {
        get: |spec| spec.resources.as_ref()?.cpus_per_task.map(u64::from),
        set: |spec, cpus| asked(spec).cpus_per_task = Some(cpus as u32),
        option: |_, cpus| format!("--cpus-per-task={cpus}"),
    },
    Knob {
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
    Knob {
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

/// Each amount that would do if it alone were lowered or, if none would, one way to lower several.
pub(super) fn alternatives(viewer: &Viewer, job: &Job) -> Vec<String> {
    let (mut state, mut trials) = (viewer.state.clone(), Trials::default());
    state.advance(viewer.now);
    let mut starts = |spec: &JobSpec| {
        trials.starts(&state, |node| viewer.outlook.responds(node), job.id(), spec)
    };
    let knobs =
        KNOBS.iter().filter_map(|knob| Some((knob, (knob.get)(&job.spec).filter(|it| *it > 1)?)));
    // An option that is given holds in every partition.
    let given = JobSpec { asked: None, sizings: Vec::new(), ..(*job.spec).clone() };
    let (knobs, mut least) = (Vec::from_iter(knobs), given.clone());
    knobs.iter().for_each(|(knob, _)| (knob.set)(&mut least, 1));
    if starts(&job.spec) || !starts(&least) {
        return Vec::new();
    }
    let mut found = Vec::new();
    for &(knob, amount) in &knobs {
        let mut spec = given.clone();
        (knob.set)(&mut spec, 1);
        if starts(&spec) {
            found.push((knob.option)(&spec, knob.highest(&spec, amount - 1, &mut starts)));
        }
    }
    if found.is_empty() {
        let lowered = knobs.iter().filter_map(|&(knob, amount)| {
            let highest = knob.highest(&least, amount, &mut starts);
            (knob.set)(&mut least, highest);
            (highest < amount).then(|| (knob.option)(&least, highest))
        });
        found.push(Vec::from_iter(lowered).join(" "));
    }
    found
}

impl Knob {
    /// The most, up to `most`, that is known to start. `spec` does with 1.
    fn highest(&self, spec: &JobSpec, most: u64, mut starts: impl FnMut(&JobSpec) -> bool) -> u64 {
        let (mut spec, mut low, mut high, mut tried) = (spec.clone(), 1, most, most);
        while low < high {
            (self.set)(&mut spec, tried);
            if starts(&spec) {
                low = tried
            } else {
                high = tried - 1
            }
            // Amounts span many powers of ten, so the middle is a geometric one.
            tried = (u128::from(low) * u128::from(high)).isqrt().max(u128::from(low) + 1) as u64;
        }
        low
    }
}
