//! The bugs that the simulator must catch.

/// Where it is planted, `replacement` is evaluated in place of the expression `find`.
pub struct Bug {
    pub name: &'static str,
    pub file: &'static str,
    /// Occurs exactly once in the file.
    pub find: &'static str,
    pub replacement: &'static str,
}

/// The bugs that need a rarer chain of faults than seeds give, each with the scenario that stages it.
pub const STAGED: &[(&str, &str)] = &[
    ("free-what-the-agent-holds", "jobs::resources_are_not_freed_while_the_agent_still_holds_them"),
    (
        "stalled-leader-marks-nodes-down",
        "controllers::a_leader_that_cannot_commit_marks_no_healthy_node_down",
    ),
];

pub const BUGS: &[Bug] = &[
    Bug {
        name: "acknowledge-before-fsync",
        file: "raft/src/store/raft.rs",
        find: "state.when_synced(move || flushed.io_completed(Ok(())))",
        replacement: "flushed.io_completed(Ok(()))",
    },
    Bug {
        name: "no-request-ids",
        file: "controller/src/leader/commands.rs",
        find: "self.state.reply(uid, id)",
        replacement: "None",
    },
    // Only for a job that has waited: a new one's script cannot be fetched before its commit.
    Bug {
        name: "launch-before-commit",
        file: "controller/src/leader/record.rs",
        find: "self.send(&node, node_orders)",
        replacement: "match (self.sessions.get(&node), unit.and_then(|it| self.state.job(it.attempt.job))) {
            (Some(super::state::AgentSession { orders, .. }), Some(job))
                if job.submitted.0 + 3000 < self.state.now().0 && matches!(event, Kind::JobStarted(_)) =>
            {
                node_orders.into_iter().for_each(|node_order| drop(orders.send(node_order)))
            }
            _ => self.send(&node, node_orders),
        }",
    },
    Bug {
        name: "ignore-attempt-number",
        file: "controller/src/leader/sessions.rs",
        find: "ended.unit?.into()",
        replacement: "let unit = Unit::from(ended.unit?);
            Unit { attempt: self.state.job(unit.attempt.job).map_or(unit.attempt, |job| job.attempt), ..unit }",
    },
    Bug {
        name: "lease-outlasts-the-timeout",
        file: "agent/src/node/lease.rs",
        find: "self.timeout().filter(|_| requeue)?",
        replacement: "self.timeout().filter(|_| requeue)? * 2",
    },
    Bug {
        name: "hash-map-order-in-apply",
        file: "core/src/facts/replies.rs",
        find: "self.expiries.push_back((self.age + LONGEST_STEP + KEPT, caller, request))",
        replacement:
            "let mut all: std::collections::HashSet<_> = self.expiries.iter().copied().collect();
            all.insert((self.age + LONGEST_STEP + KEPT, caller, request));
            self.expiries = all.into_iter().collect()",
    },
    Bug {
        name: "drop-completion-in-election",
        file: "agent/src/node/mod.rs",
        find: "hello.ended.push(ended(unit, outcome.clone()))",
        replacement: "hello.running.push(unit.into())",
    },
    Bug {
        name: "new-leader-marks-nodes-down",
        file: "core/src/sessions/mod.rs",
        find: "silence > timeout + TICK",
        replacement: "liveness.session.is_none()",
    },
    Bug {
        name: "stalled-leader-marks-nodes-down",
        file: "controller/src/leader_loop/mod.rs",
        find: "self.can_hear_nodes()",
        replacement: "true",
    },
    Bug {
        name: "gpu-given-twice",
        file: "core/src/index/resources/usage.rs",
        find: "self.gpus.extend(&share.gpus)",
        replacement: "",
    },
    Bug {
        name: "free-what-the-agent-holds",
        file: "core/src/sessions/tracker.rs",
        find: "!self.superseded.is_empty()",
        replacement: "false",
    },
    Bug {
        name: "read-without-the-lead",
        file: "controller/src/reads/serve.rs",
        find: "self.log.confirm_lead().await",
        replacement: "Ok(())",
    },
    Bug {
        name: "steps-share-a-cpu",
        file: "core/src/schedule/step/room.rs",
        find: "is_exact && held.cpus.binary_search(cpu).is_err()",
        replacement: "true",
    },
    Bug {
        name: "job-ends-before-its-steps",
        file: "core/src/decide/jobs/ending.rs",
        find: "steps_ended == whole.run.steps.len()",
        replacement: "true",
    },
    Bug {
        name: "forget-to-authorise",
        file: "core/src/policy/access.rs",
        find: "privilege >= needed",
        replacement: "true",
    },
    Bug {
        name: "afterok-forgets-a-failure",
        file: "core/src/index/dependency/judge.rs",
        find: "once_ended(!awaited_status.failed)",
        replacement: "once_ended(true)",
    },
    Bug {
        name: "throttle-is-ignored",
        file: "core/src/index/queue/wait.rs",
        find: "throttle.saturating_sub(state.array_parts().running(job.submitted_id()))",
        replacement: "throttle",
    },
    Bug {
        name: "plan-is-not-checked-again",
        file: "core/src/schedule/plan.rs",
        find: "has_room(state, job, &demand, partition, portions)",
        replacement: "(has_room(state, job, &demand, partition, portions) || super::has_licenses(state, &demand))",
    },
    Bug {
        name: "resume-on-anothers-cpus",
        file: "core/src/decide/jobs/control.rs",
        find: "state.usage(node).has_cpu(cpu)",
        replacement: "false",
    },
    Bug {
        name: "group-limit-forgets-the-group",
        file: "core/src/policy/limits.rs",
        find: "held.running.get(tres)",
        replacement: "0",
    },
    Bug {
        name: "scheduler-favours-one-user",
        file: "core/src/schedule/order.rs",
        find: "spec.reservation.is_empty()",
        replacement: "spec.reservation.is_empty() && job.owner.uid != 1002",
    },
    Bug {
        name: "erased-script-is-not-stored-again",
        file: "controller/src/leader/record.rs",
        find: "self.attachment_store.forget(&erased.attachments)",
        replacement: "",
    },
    Bug {
        name: "erasure-stays-on-disk",
        file: "controller/src/upkeep/erasure.rs",
        find: "self.log.erase(erasure).await?",
        replacement: "",
    },
    Bug {
        name: "whole-reply-is-logged",
        file: "controller/src/leader/commands.rs",
        find: "abridged(&reply)",
        replacement: "reply.clone()",
    },
    Bug {
        name: "past-sees-later-endings",
        file: "core/src/facts/mod.rs",
        find: "end.serial < self.endings",
        replacement: "true",
    },
    Bug {
        name: "component-starts-alone",
        file: "core/src/schedule/together.rs",
        find: "all.extend(events.iter().cloned())",
        replacement: "all.extend(events.iter().filter(|_| !job.is_later_component()).cloned())",
    },
    Bug {
        name: "nodes-root-changes-any-job",
        file: "core/src/policy/access.rs",
        find: "trust::is_on(state, job, &limit.node)",
        replacement: "job.id().0 > 0 && !limit.node.is_empty()",
    },
    Bug {
        name: "mail-is-dropped-unsent",
        file: "controller/src/site/mail.rs",
        find: "self.deliver(&mail, turns).await",
        replacement: "match mail.serial % 7 { 0 => Ok(true), _ => self.deliver(&mail, turns).await }",
    },
];
