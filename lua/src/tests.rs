//! What a script's reads and writes do. `tests/conformance/lua` compares whole scripts with Slurm.

use muster_proto::v1::job_change::Field;
use muster_proto::v1::lua_answer::Failure;
use muster_proto::v1::lua_call::Request;
use muster_proto::v1::{
    GpuRequest, Hold, JobChange, JobSpec, LuaAnswer, LuaCall, LuaFilter, LuaSetup, LuaSubmission,
    LuaUpdate, Resources,
};

use crate::check;
use crate::fields::{self, Effect, Form};
use crate::script::Script;

fn filter(script: &str) -> LuaFilter {
    LuaFilter { script: script.to_owned().into(), ..LuaFilter::default() }
}

fn call(body: &str, gres_prefix: &str, spec: JobSpec, request: Request) -> LuaAnswer {
    let script =
        format!("function slurm_job_submit(j) {body} end slurm_job_modify = slurm_job_submit");
    let filter = Some(filter(&script));
    let setup = LuaSetup { filter, gres_prefix: gres_prefix.into(), ..LuaSetup::default() };
    let call = LuaCall { spec: Some(spec), request: Some(request), ..LuaCall::default() };
    Script::load(&setup).unwrap().call(call)
}

fn submit(body: &str) -> LuaAnswer {
    call(body, "gres/", JobSpec::default(), Request::Submission(LuaSubmission::default()))
}

fn update(body: &str, changes: Vec<Field>, hold: Option<Hold>) -> LuaAnswer {
    let changes = changes.into_iter().map(|field| JobChange { field: Some(field) }).collect();
    let update = LuaUpdate { changes, hold: hold.map(i32::from), ..LuaUpdate::default() };
    let job = JobSpec { qos: "low".into(), ..JobSpec::default() };
    call(body, "gres/", job, Request::Update(update))
}

fn fields_of(changes: Vec<JobChange>) -> Vec<Field> {
    changes.into_iter().filter_map(|change| change.field).collect()
}

#[test]
fn every_write_reaches_the_job_or_refuses_it() {
    for row in fields::rows().iter().filter(|row| !["script", "min_cpus"].contains(&row.name)) {
        let value = match row.name {
            "acctg_freq" => "'task=5'",
            "contiguous" | "requeue" => "1",
            "tres_bind" => "'gres/gpu:closest'",
            "tres_per_task" => "'gres/gpu=2'",
            name if name.contains("tres") => "'gres/gpu:2'",
            _ if row.form == Form::Text => "'x:2'",
            _ => "2",
        };
        let answer =
            submit(&format!("j.req_switch = 1 j.sockets_per_node = 1 j.{} = {value}", row.name));
        let is_logged = answer.amendments.iter().any(|amendment| amendment.field == row.name);
        match row.effect {
            Effect::Unsupported => assert!(matches!(answer.failure, Some(Failure::Unsupported(_)))),
            Effect::Ignored => assert!(answer.failure.is_none() && !is_logged),
            Effect::Sets(_) | Effect::Joint => {
                let read = row.read(&answer.spec.unwrap_or_else(|| panic!("{}", row.name)));
                let text =
                    read.as_integer().map_or(format!("'{}'", read.string()), |it| it.to_string());
                assert!(is_logged && text == value, "{} is {text}", row.name);
            }
        }
    }
}

#[test]
fn scripts_for_older_releases_get_their_prefix_and_their_functions() {
    let gpus = Some(GpuRequest { count: 2, ..GpuRequest::default() });
    let spec = JobSpec { resources: Some(Resources { gpus, ..<_>::default() }), ..<_>::default() };
    let body = "slurm.log_user('%s %d%% %d', j.gres, 7 / 2, table.getn { unpack { 1, 2 } })
        j.gres = 'gres:gpu:3'";
    let answer = call(body, "gres:", spec, Request::Submission(LuaSubmission::default()));
    assert_eq!(answer.message, "gres:gpu:2 3% 2\n");
    assert_eq!(answer.spec.unwrap().resources.unwrap().gpus.unwrap().count, 3);
}

#[test]
fn an_error_that_muster_does_not_know_still_refuses() {
    assert_eq!(submit("return slurm.ESLURM_OF_A_LATER_RELEASE").status, -1);
    assert!(matches!(submit("return #slurm.jobs").failure, Some(Failure::LuaError(_))));
}

#[test]
fn a_script_drops_and_replaces_the_changes_of_an_update() {
    let body = "assert(j.account == '' and j.time_limit == 5)
        j.time_limit = slurm.NO_VAL j.comment = 'seen' j.qos = 'low'";
    let answer = update(body, vec![Field::AddMinutes(5), Field::Account("".into())], None);
    assert_eq!(fields_of(answer.added), [Field::Comment("seen".into())]);
    assert!(fields_of(answer.dropped).contains(&Field::AddMinutes(0)));
    assert!(update("j.dependency = 'afterok:1'", vec![], None).failure.is_some());

    let held = update("j.comment = 'x'", vec![], Some(Hold::User));
    assert!(held.failure.is_none() && held.message.contains("cannot set comment"));
    assert!(update("j.priority = 0", vec![], Some(Hold::None)).failure.is_some());
}

#[test]
fn a_check_names_the_line_of_an_error_and_what_would_not_work() {
    let script = "\u{feff}#!/usr/bin/lua\r\nfunction slurm_job_submit(j)\r\n\
        if j.reboot == 1 then j.site_factor = 2 end -- j.container = 'x'\r\nend";
    let findings = check(&filter(script));
    assert!(findings.errors.is_empty(), "{findings:?}");
    let [modify, factor] = &findings.warnings[..] else { panic!("{findings:?}") };
    assert!(modify.contains("slurm_job_modify") && factor.contains("sets site_factor"));
    assert!(
        check(&filter(&format!("{script}\nend"))).errors[0]
            .to_string()
            .starts_with("job_submit.lua:5:")
    );
}
