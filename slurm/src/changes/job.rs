//! The fields of a job, under the keys of `scontrol update`, or else of `scontrol show job`.

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{Hint, JobRemarks, JobSpec, Resources, memory};

use super::{RecordFields, counted, joined, optional, time};
use crate::private_texts::shown_mail_user;
use crate::syntax::{duration, gres, mail, signal, size};
use crate::units::{Mib, Minutes};

pub fn of_job(spec: &JobSpec) -> RecordFields {
    let JobSpec {
        name,
        partitions,
        account,
        qos,
        qos_choices,
        comment,
        admin_comment,
        extra,
        wckey,
        resources,
        time_limit_minutes,
        least_minutes,
        begin_ms,
        deadline_ms,
        dependency,
        kill_on_invalid_dependency,
        priority,
        nice,
        requeue,
        expedite,
        no_kill,
        reservation,
        licenses,
        warning,
        work_dir,
        stdin,
        stdout,
        stderr,
        append,
        mail_user: _,
        mail_attachment: _,
        mail_types,
        sample_interval_s,
        oom_kills_step,
        gpu_bind,
        mem_bind,
        network,
        // These are fixed at submission. Holds and throttles are events of their own.
        kind: _,
        container: _,
        submit_host: _,
        submit_dir: _,
        command: _,
        component: _,
        hold: _,
        array: _,
        // The leader derives these from the others.
        association: _,
        owners_name: _,
        asked: _,
        sizings: _,
        is_drawn_in: _,
        former_mail_attachments: _,
        undone_attempts: _,
        undone_part: _,
    } = spec;
    let path = |path: &[u8]| String::from_utf8_lossy(path).into_owned();
    let signal = warning.map(|it| {
        format!("{}@{}", signal::format(it.signal.unwrap_or_default().number), it.lead_s)
    });
    let own = vec![
        ("JobName", name.clone()),
        ("Partition", joined(partitions)),
        ("Account", account.clone()),
        ("QOS", if qos_choices.is_empty() { qos.clone() } else { joined(qos_choices) }),
        ("Priority", optional(*priority)),
        ("Nice", nice.to_string()),
        ("TimeLimit", optional(time_limit_minutes.map(limit))),
        ("TimeMin", optional(least_minutes.map(limit))),
        ("StartTime", time(*begin_ms)),
        ("Deadline", time(*deadline_ms)),
        ("Dependency", dependency.clone()),
        ("KillOInInvalidDependent", optional(kill_on_invalid_dependency.map(switch))),
        ("ReservationName", reservation.clone()),
        ("Licenses", counted(licenses)),
        ("Requeue", optional(requeue.map(switch))),
        ("Expedite", optional(expedite.then(|| switch(true)))),
        ("NoKill", optional(no_kill.then(|| switch(true)))),
        ("Signal", optional(signal)),
        ("Comment", comment.clone()),
        ("AdminComment", admin_comment.clone()),
        ("Extra", extra.clone()),
        ("WCKey", wckey.clone()),
        ("WorkDir", path(work_dir)),
        ("StdIn", path(stdin)),
        ("StdOut", path(stdout)),
        ("StdErr", path(stderr)),
        ("OpenMode", optional(append.map(|appends| if appends { "append" } else { "truncate" }))),
        ("MailUser", shown_mail_user(spec)),
        ("MailType", optional((!mail_types.is_empty()).then(|| mail::format(spec.mail_types())))),
        ("AcctgFreq", sample_interval_s.to_string()),
        ("OOMKillStep", optional(oom_kills_step.map(switch))),
        ("TresBind", gpu_bind.clone()),
        ("MemBind", mem_bind.clone()),
        ("Network", network.clone()),
    ];
    [own, of_resources(resources.as_ref().unwrap_or(&Resources::default()))].concat()
}

fn of_resources(asked: &Resources) -> RecordFields {
    let Resources {
        min_nodes,
        max_nodes,
        node_counts,
        tasks,
        tasks_per_node,
        tasks_per_socket,
        tasks_per_core,
        tasks_per_gpu,
        cpus_per_task,
        min_cpus_per_node,
        cpus_per_gpu,
        memory,
        gpus,
        same_gpus,
        counted: other_gres,
        exclusive,
        exclusive_user,
        oversubscribe,
        required_nodes,
        excluded_nodes,
        constraint,
        preferred,
        tmp_disk_mib,
        threads_per_core,
        cores_per_socket,
        sockets_per_node,
        hint: _,
        system_cores,
        overcommit,
        contiguous,
        spread,
        prefers_min_nodes,
        distribution,
        task_nodes,
        near_gpus,
        switches,
        segment,
    } = asked;
    let nodes = match (min_nodes, max_nodes) {
        _ if !node_counts.is_empty() => joined(node_counts),
        (least, Some(most)) if *least != Some(*most) => format!("{}-{most}", least.unwrap_or(1)),
        (least, _) => optional(*least),
    };
    let memory_per = |per| {
        optional(memory.filter(|it| it.per() == per).map(|memory| size::format(Mib(memory.mib))))
    };
    let gpus_per = |per| {
        gpus.iter().chain(same_gpus).filter(move |it| it.per() == per).map(gres::format_request)
    };
    let other_gres = other_gres.iter().map(|it| format!("gres/{}", gres::format_counted(it)));
    let sharing = match (exclusive, exclusive_user, oversubscribe) {
        (true, ..) => "NO",
        (_, true, _) => "USER",
        (.., true) => "YES",
        _ => "OK",
    };
    let hint = Some(asked.hint()).filter(|hint| *hint != Hint::None);
    let hint = hint.map(|hint| hint.as_str_name().trim_start_matches("HINT_").to_lowercase());
    let switches =
        switches.map(|it| format!("{}@{}", it.count, duration::padded(it.wait_s().into())));
    vec![
        ("NumNodes", nodes),
        ("NumTasks", optional(*tasks)),
        ("TasksPerNode", optional(*tasks_per_node)),
        ("NtasksPerSocket", optional(*tasks_per_socket)),
        ("NtasksPerCore", optional(*tasks_per_core)),
        ("NtasksPerTRES", optional(*tasks_per_gpu)),
        ("CPUsPerTask", optional(*cpus_per_task)),
        ("MinCPUsNode", optional(*min_cpus_per_node)),
        ("CpusPerTres", optional(*cpus_per_gpu)),
        ("MinMemoryNode", memory_per(memory::Per::Node)),
        ("MinMemoryCPU", memory_per(memory::Per::Cpu)),
        ("MemPerTres", memory_per(memory::Per::Gpu)),
        ("MinTmpDiskNode", size::format(Mib(*tmp_disk_mib))),
        ("Gres", joined(gpus_per(Per::Node).chain(other_gres))),
        ("TresPerJob", joined(gpus_per(Per::Job))),
        ("TresPerSocket", joined(gpus_per(Per::Socket))),
        ("TresPerTask", joined(gpus_per(Per::Task))),
        ("GresEnforceBind", optional(near_gpus.map(switch))),
        ("OverSubscribe", sharing.into()),
        ("ReqNodeList", required_nodes.clone()),
        ("ExcNodeList", excluded_nodes.clone()),
        ("Features", constraint.clone()),
        ("Prefer", preferred.clone()),
        ("ThreadsPerCore", optional(*threads_per_core)),
        ("CoresPerSocket", optional(*cores_per_socket)),
        ("SocketsPerNode", optional(*sockets_per_node)),
        ("Hint", optional(hint)),
        ("CoreSpec", optional(*system_cores)),
        ("Overcommit", switch(*overcommit)),
        ("Contiguous", switch(*contiguous)),
        ("SpreadJob", switch(*spread)),
        ("UseMinNodes", switch(*prefers_min_nodes)),
        ("Distribution", distribution.clone()),
        ("TaskNodeList", task_nodes.clone()),
        ("Switches", optional(switches)),
        ("SegmentSize", optional(*segment)),
    ]
}

/// The fields that `sacctmgr modify job` sets, with no others.
pub fn of_remarks(remarks: &JobRemarks) -> RecordFields {
    let JobRemarks {
        job: _,
        comment,
        extra,
        derived_exit_code,
        admin_comment,
        system_comment,
        wckey,
    } = remarks.clone();
    let all = [
        ("Comment", comment),
        ("Extra", extra),
        ("DerivedExitCode", derived_exit_code.map(|code| code.to_string())),
        ("AdminComment", admin_comment),
        ("SystemComment", system_comment),
        ("WCKey", wckey),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// A time limit in minutes, as `scontrol` writes it.
pub fn limit(minutes: u32) -> String {
    Minutes(minutes).duration().map_or("UNLIMITED".into(), |it| duration::padded(it.as_secs()))
}

fn switch(is_on: bool) -> String {
    u8::from(is_on).to_string()
}
