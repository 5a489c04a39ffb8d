//! The mail that falls due as time passes and arrays run.

use std::iter::successors;

use muster_proto::v1::MailType::{
    self, ArrayTasks, Begin, End, Fail, InvalidDepend, Requeue, TimeLimit, TimeLimit50, TimeLimit90,
};
use muster_proto::v1::job_change::{Field, MailTypes};

use crate::world::*;

fn submit_with_mail(
    world: &mut World,
    words: &str,
    types: &[MailType],
) -> muster_slurm::units::JobId {
    let mail_types = types.iter().map(|kind| (*kind).into()).collect();
    let spec = Some(JobSpec { mail_types, ..spec(words) });
    let payload = Some(Payload::default());
    let job = world.state.next_job_id();
    world.ask(OWNER, Action::Submit(Submit { spec, payload, ..Submit::default() })).unwrap();
    job
}

fn due(world: &World) -> Vec<MailType> {
    let outbox = world.state.outbox();
    let mails = successors(outbox.first_after(0), |mail| outbox.first_after(mail.serial));
    mails.map(|mail| mail.kind()).collect()
}

#[test]
fn each_part_of_the_time_limit_is_mailed_once_and_a_suspension_puts_it_off() {
    let mut world = World::new();
    let job = submit_with_mail(&mut world, "t=100", &[TimeLimit50, TimeLimit90, TimeLimit, Fail]);
    let suspend = |resume| Action::Suspend(Suspend { filter: only(job), resume, after: 0 });
    world.wait(49 * 60);
    world.ask(ROOT, suspend(false)).unwrap();
    world.wait(3600);
    world.ask(ROOT, suspend(true)).unwrap();
    assert_eq!(due(&world), []);
    world.wait(60);
    assert_eq!(due(&world), [TimeLimit50]);
    world.wait(40 * 60 - 1);
    assert_eq!(due(&world), [TimeLimit50]);
    world.wait(1);
    world.finish(job, Outcome { timed_out: true, ..exited(0) });
    assert_eq!(due(&world), [TimeLimit50, TimeLimit90, TimeLimit, Fail]);
}

#[test]
fn an_array_has_one_mail_of_each_kind_unless_its_tasks_are_asked_for() {
    for (more, expected) in [
        (&[][..], &[Begin, TimeLimit50, Fail][..]),
        (&[ArrayTasks], &[Begin, Begin, TimeLimit50, TimeLimit50, Fail, End]),
    ] {
        let mut world = World::new();
        let array = submit_with_mail(
            &mut world,
            "a=1-2 t=2",
            &[&[Begin, End, Fail, TimeLimit50], more].concat(),
        );
        world.wait(60);
        world.finish(world.task(array, 1), exited(1));
        world.finish(world.task(array, 2), exited(0));
        assert_eq!(due(&world), expected);
    }
}

#[test]
fn a_hopeless_dependency_is_mailed_once_and_before_it_ends_the_job() {
    for (conf, expected) in [
        ("", &[InvalidDepend][..]),
        ("DependencyParameters=kill_invalid_depend", &[InvalidDepend, End]),
    ] {
        let mut world = World::with(conf);
        let other = world.submit("");
        submit_with_mail(&mut world, &format!("d=afterok:{other}"), &[InvalidDepend, End]);
        world.finish(other, exited(1));
        world.wait(60);
        assert_eq!(due(&world), expected);
    }
}

#[test]
fn an_update_can_ask_for_mail_but_not_for_an_option_of_the_mailer() {
    let mut world = World::new();
    let job = world.submit("");
    let refused = world.update(OWNER, only(job), Field::MailUser("-x".into()));
    assert_eq!(refused, Err(Code::InvalidMailUser));
    let types = MailTypes { types: vec![Requeue.into(), End.into()] };
    world.update(OWNER, only(job), Field::MailTypes(types)).unwrap();
    world.finish(job, ended_as(outcome::Kind::Lost));
    assert_eq!(due(&world), [Requeue]);
}
