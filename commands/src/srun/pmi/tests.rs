//! Tests of the PMI server, with the exchanges that MPI libraries make.

use proptest::prelude::*;

use muster_slurm::pmi::{PmiMessage, PmiVersion};

use super::store::VALUE_BYTES;
use super::*;

/// A server for three ranks, of which the first two share a node.
fn server() -> PmiServer {
    PmiServer::new("7.0".into(), &[0, 0, 1])
}

/// Sends text as a rank, and gives the answers, each after its rank.
fn say(server: &mut PmiServer, rank: u32, text: &str) -> String {
    server.receive(rank, text.as_bytes()).unwrap();
    let answers = server.answers().into_iter();
    answers.map(|(rank, bytes)| format!("{rank}>{}", String::from_utf8(bytes).unwrap())).collect()
}

fn second() -> PmiServer {
    let mut server = server();
    for rank in 0..3 {
        let answer = say(&mut server, rank, "cmd=init pmi_version=2 pmi_subversion=0\n");
        assert!(answer.ends_with("rc=0 pmi_version=2 pmi_subversion=0\n"));
    }
    server
}

fn framed(body: &str) -> String {
    format!("{:<6}{body}", body.len())
}

#[test]
fn version_one_shares_values_across_a_barrier() {
    let server = &mut server();
    assert_eq!(say(server, 0, "cmd=put kvsname=7.0 key=k val"), "");
    assert_eq!(say(server, 0, "ue=a b\ncmd=barrier_in\n"), "0>cmd=put_result rc=0\n");
    assert_eq!(say(server, 1, "cmd=barrier_in\n"), "");
    assert_eq!(say(server, 2, "cmd=barrier_in\n").matches("cmd=barrier_out").count(), 3);
    assert_eq!(say(server, 2, "cmd=get key=k\n"), "2>cmd=get_result rc=0 value=a b\n");
    assert_eq!(say(server, 2, "cmd=get key=x\n"), "2>cmd=get_result rc=-1 msg=not_found\n");
    assert!(
        say(server, 1, "cmd=get key=PMI_process_mapping\n")
            .ends_with("=(vector,(0,1,2),(1,1,1))\n")
    );
}

#[test]
fn version_two_escapes_semicolons_and_keeps_node_attributes_apart() {
    let server = &mut second();
    let wait = framed("cmd=info-getnodeattr;thrid=9;key=k;wait=TRUE;");
    assert_eq!(say(server, 1, &wait) + &say(server, 2, &wait), "");
    let woken = framed("cmd=info-getnodeattr-response;thrid=9;rc=0;found=TRUE;value=a;;b;");
    let put = framed("cmd=info-putnodeattr-response;rc=0;");
    let answers = say(server, 0, &framed("cmd=info-putnodeattr;key=k;value=a;;b;"));
    assert_eq!(answers, format!("1>{woken}0>{put}"));
}

#[test]
fn what_is_too_large_is_refused() {
    let put = format!("cmd=put key=k value={}\n", "x".repeat(VALUE_BYTES + 1));
    assert_eq!(say(&mut server(), 0, &put), "0>cmd=put_result rc=-1 msg=value_too_long\n");
    let too_long = Err(PmiFailure::Malformed(0, PmiFramingError::TooLong));
    assert_eq!(server().receive(0, &[b'x'; muster_slurm::pmi::MOST_BYTES]), too_long);
    assert_eq!(second().receive(0, b"999999"), too_long);
}

#[test]
fn nobody_is_left_waiting_for_a_rank_that_is_gone() {
    let mut early = server();
    assert_eq!(early.end(1, false), Ok(()));
    assert_eq!(early.receive(0, b"cmd=barrier_in\n"), Err(PmiFailure::ExitedEarly(1)));
    assert_eq!(second().end(2, true), Err(PmiFailure::ExitedEarly(2)));
    let mut finalized = second();
    say(&mut finalized, 2, &framed("cmd=finalize;"));
    assert_eq!(finalized.end(2, true), Ok(()));
    let abort = server().receive(1, b"cmd=abort exitcode=3\n");
    assert_eq!(abort, Err(PmiFailure::Aborted { rank: 1, code: 3, message: String::new() }));
}

#[test]
fn a_long_cyclic_mapping_is_cut_to_one_round() {
    assert_eq!(store::mapping(&[0, 1, 0, 1]).unwrap(), "(vector,(0,2,1),(0,2,1))");
    let node_of_rank = Vec::from_iter((0..4000).map(|rank| rank % 4));
    assert_eq!(store::mapping(&node_of_rank).unwrap(), "(vector,(0,4,1))");
}

proptest! {
    #![proptest_config(crate::views::builders::seeded())]

    #[test]
    fn messages_survive_the_wire(value in "[a;= ]{0,9}a", cut in 0..40usize) {
        for version in [PmiVersion::One, PmiVersion::Two] {
            let message = PmiMessage::new("put").with("value", &value);
            let bytes = message.encode(version);
            prop_assert_eq!(PmiMessage::decode(&bytes[..cut.min(bytes.len() - 1)], version), Ok(None));
            prop_assert_eq!(PmiMessage::decode(&bytes, version), Ok(Some((message, bytes.len()))));
        }
    }

    #[test]
    fn any_bytes_get_no_more_answers_than_requests(text in "([0-9 ]{6})?(cmd=|init|put|kvs-get|;|\n| |.){0,30}") {
        for mut server in [server(), second()] {
            server.receive(0, text.as_bytes()).ok();
            prop_assert!(server.answers().len() <= text.matches("cmd=").count());
        }
    }
}
