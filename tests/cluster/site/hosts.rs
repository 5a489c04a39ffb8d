//! Hosts join with tokens, are identified by their certificates, and can be revoked.

use std::time::Duration;

use muster_proto::tls;
use muster_proto::tls::{Authority, Credentials, Identity, Role, TlsFolder};
use muster_slurm::config::CERTIFICATE_LIFETIME;
use nix::sys::signal::Signal;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

use crate::support::{BackgroundProcess, Cluster, free_address, wait_for};

crate::tests! {
    Nothing: every_rpc_admits_only_its_own_roles_on_every_port,
    Nothing: a_token_works_once_for_each_host_that_it_names_and_until_it_expires,
    Nothing: a_reusable_token_replaces_a_node_that_no_longer_answers,
    Nothing: a_repeated_init_or_join_changes_nothing,
    Nothing: a_host_with_a_bad_certificate_blames_itself,
    Nothing: a_revoked_host_is_shut_out_until_it_joins_again,
    Nothing: only_a_console_changes_the_configuration_and_the_hosts,
    Nothing: controllers_go_from_three_to_five_to_one,
}

/// The roles that may make each call. A new call fails the test until it is listed here.
fn callers(call: &str) -> &'static [&'static str] {
    match call.rsplit_once('.').unwrap().1 {
        "Peer/Call" | "Controller/Rejoin" => &["controller"],
        "Controller/Probe" => &["controller", "console", "node"],
        "Controller/Attend"
        | "Controller/Execute"
        | "Controller/Read"
        | "Controller/Renew"
        | "Controller/Verify"
        | "Steps/Attach"
        | "Steps/Deliver"
        | "Steps/Measure"
        | "Trust/CheckStepCaller"
        | "Witness/Ask" => &["console", "node"],
        "Door/Join" => &["guest"],
        "Client/Execute" | "Client/Read" | "Client/Events" | "Client/Verify"
        | "Client/Controllers" | "Client/Attach" | "Client/Measure" | "Client/Adopt"
        | "Client/Deliver" | "Client/OwnAddress" => &[],
        other => panic!("who may call {other}?"),
    }
}

/// Whether an empty message gets as far as a service.
async fn is_served(channel: Channel, call: &str) -> bool {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let request = tokio_stream::once(());
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    let is_barred = |status: &Status| {
        std::error::Error::source(status).is_some()
            || matches!(status.code(), Code::Unauthenticated | Code::Unimplemented)
            || status.message() == "not for this host's role"
    };
    let reply = client.streaming(Request::new(request), call.parse().unwrap(), codec).await;
    !reply.is_err_and(|status| is_barred(&status))
}

fn every_rpc_admits_only_its_own_roles_on_every_port() {
    let cluster = Cluster::start();
    cluster.sh("muster token gone | muster join - --name gone --state gone; muster revoke gone");
    wait_for("n1/revocations", || {
        cluster
            .run("cd $MUSTER_DIR/etc/hosts; muster log verify >&2 && grep -l gone n1/revocations")
            .out
    });
    let ca = cluster.local.authority().ca().unwrap();
    let foreign = |role| {
        let folder = TlsFolder::at(cluster.path(Role::as_str(role)));
        let name = "ctl2";
        let identity = Identity::founder(name, role);
        Authority::generate().unwrap().issue(&identity, CERTIFICATE_LIFETIME, &folder).unwrap();
        // The stranger trusts this cluster's CA, so only the cluster can refuse the connection.
        std::fs::write(folder.path().join("ca.pem"), &ca).unwrap();
        folder
    };
    let hosts = [
        ("controller", cluster.local.credentials("ctl2")),
        ("console", cluster.local.credentials("login")),
        ("node", cluster.local.credentials("n2")),
        ("revoked", TlsFolder::at(cluster.path("gone/credentials/agent"))),
        ("foreign node", foreign(Role::Agent)),
        ("foreign controller", foreign(Role::Controller)),
    ];
    let controller = &cluster.local.addresses().unwrap()[0];
    let ports = [controller.for_agents(), controller.for_log()];
    let node =
        cluster.sh("muster log show --kind node_registered --node n1 | grep -o '127[0-9.:]*'");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let guest = |port| tls::dial_as_guest(&tls::to_der(&ca).unwrap(), port).unwrap();
        let mut all = vec![("guest", Vec::from_iter(ports.iter().map(|port| guest(port))))];
        for (who, folder) in &hosts {
            let host = Credentials::load(folder).unwrap();
            let channels = ports.iter().map(|port| host.dial(port).unwrap());
            all.push((who, channels.chain([host.dial_agent("n1", &node).unwrap()]).collect()));
        }
        for call in muster_proto::json::calls() {
            let mut served = Vec::new();
            for (who, channels) in &all {
                for channel in channels {
                    served.extend(is_served(channel.clone(), &call).await.then_some(*who));
                }
            }
            assert_eq!(served, callers(&call), "{call}");
        }
    });
}

fn a_token_works_once_for_each_host_that_it_names_and_until_it_expires() {
    let cluster = Cluster::start();
    cluster.sh("muster token 'a[1-2]' >token; muster token b --lifetime 0:01 >brief");
    let join = |token: &str, name: &str, state: &str| {
        let ran = cluster.run(&format!("muster join - --name {name} --state {state} <{token}"));
        (ran.code, ran.err.contains("token"))
    };
    assert_eq!(join("token", "a1", "first"), (0, false));
    assert_eq!(join("token", "a1", "second"), (1, true));
    assert_eq!(join("token", "n1", "second"), (1, true));
    cluster.sh("head -c 300 token >cut; fold -w 60 token | sed 's/$/\\r/' >mailed");
    assert_eq!(join("cut", "a2", "second"), (1, true));
    assert_eq!(join("mailed", "a2", "second"), (0, false));

    let expiry =
        "muster log show --kind hosts_invited --json | grep -o 'expires_ms\":[0-9]*' | tail -n1";
    let expiry: i64 = cluster.sh(expiry).rsplit(':').next().unwrap().parse().unwrap();
    wait_for(true, || jiff::Timestamp::now().as_millisecond() > expiry);
    assert_eq!(join("brief", "b", "third"), (1, true));
    assert_eq!(cluster.sh("muster log show --kind host_joined | wc -l"), "2");
    assert_eq!(cluster.sh("stat -c %a first/credentials/agent{,/host.pem}"), "700\n600");
}

fn a_reusable_token_replaces_a_node_that_no_longer_answers() {
    let cluster = Cluster::with_settings("SlurmdTimeout=10");
    cluster.sh("muster token --reusable 'n1,d[1-2]' --network 127.0.0.0/30 >wide
         muster token --reusable 'd[1-2]' >narrow");
    let join = |token: &str, name: &str, state: &str| {
        cluster.run(&format!("muster join - --name {name} --state {state} <{token}")).err
    };
    let says = |told: String, words| assert!(told.contains(words), "{told}");
    says(cluster.run("muster token --reusable ctl1").err, "ctl1 is a controller");
    says(cluster.run("muster token --reusable d1 --role console").err, "only for compute nodes");
    says(join("wide", "n1", "second"), "n1 has joined, and its agent still answers");
    says(join("narrow", "d1", "d1"), "d1 is not a configured node");
    cluster.sh(
        "printf 'NodeName=d1 NodeAddr=127.0.0.1\\nNodeName=d2 NodeAddr=127.0.0.2\\n' >>slurm.conf
         muster config apply slurm.conf",
    );
    says(join("narrow", "d1", "d1"), "d1 has joined.");
    says(join("narrow", "d2", "d2"), "127.0.0.1 is neither the address of d2");

    // A machine that has vanished closes no connection.
    cluster.signal("n1", Signal::SIGSTOP);
    let told = join("wide", "n1", "second");
    cluster.signal("n1", Signal::SIGCONT);
    says(told, "n1 has joined.");
    wait_for(true, || cluster.output("n1").contains("the certificate of n1 has been revoked"));
    let _agent =
        cluster.daemon("muster agent --state second --socket n1.sock --listen 127.0.0.1:0");
    assert_eq!(cluster.sh("srun -w n1 printenv SLURMD_NODENAME"), "n1");
    says(cluster.sh("muster log show --kind host_joined --node n1"), "n1 joins from 127.0.0.1");
    wait_for("1", || cluster.run("grep -c n1 $MUSTER_DIR/etc/hosts/n2/revocations").out);
    assert_eq!(
        cluster.sh(
            "muster hosts ctl1,d2,login,n1 | awk '{print $1, $2, $3, $4 ~ /^[0-9]/, $5 ~ /^2/}'"
        ),
        "NAME ROLE SPEAKS_FOR 0 0\nctl1 controller anyone 1 1\nd2 node nobody 0 0\n\
         login console anyone 1 1\nn1 node its-jobs 1 1"
    );

    cluster.sh("muster token --revoke $(muster token --list | awk '/127.0.0.0.30/ {print $1}')");
    assert_eq!(cluster.sh("muster token --list | awk 'NR > 1 {print $3, $6}'"), "reusable d[1-2]");
    says(join("wide", "d2", "d2"), "expired or been revoked");
}

fn a_repeated_init_or_join_changes_nothing() {
    let cluster = Cluster::start();
    let commands = format!(
        "muster init --name own --state own --address {}
         muster join - --name desk --state desk <token
         muster join - --name ctl4 --state ctl4 --address {} <for-ctl4",
        free_address(),
        free_address()
    );
    let traces =
        "find own desk ctl4 -type f | sort | xargs cksum; muster log show --kind host_joined";
    cluster.sh("muster token desk >token; muster token ctl4 --role controller >for-ctl4");
    cluster.sh(&commands);
    let before = cluster.sh(traces);
    cluster.sh(&commands);
    cluster.sh("muster token desk | muster join - --name desk --state desk");
    assert_eq!(cluster.sh(traces), before);
    assert_eq!(cluster.run("muster init --name other --state own").code, 1);
    assert_eq!(cluster.run("muster init --name desk --state desk").code, 1);
}

fn a_host_with_a_bad_certificate_blames_itself() {
    let cluster = Cluster::start();
    let own = Authority::open(&cluster.local.authority()).unwrap();
    let foreign = Authority::generate().unwrap();
    let hosts = [
        ("old", &own, Duration::ZERO, "this host's certificate has expired"),
        ("strange", &foreign, CERTIFICATE_LIFETIME, "do not accept each other's certificates"),
        ("n2", &own, CERTIFICATE_LIFETIME, "the certificate of n2 has been revoked"),
    ];
    cluster.sh("muster revoke n2");
    let _agents = hosts.map(|(name, authority, lifetime, _)| {
        let folder = TlsFolder::at(cluster.path(format!("{name}/credentials/agent")));
        authority.issue(&Identity::founder(name, Role::Agent), lifetime, &folder).unwrap();
        folder.keep_controllers(&cluster.local.addresses().unwrap()).unwrap();
        wait_for(true, || {
            let expired_ms = jiff::Timestamp::now().as_millisecond() - 1000;
            !lifetime.is_zero() || Credentials::load(&folder).unwrap().expires_ms() < expired_ms
        });
        cluster.sh(&format!("echo MusterSocket={name}.sock >{name}.conf"));
        cluster.daemon(&format!("muster agent --no-jobs --state {name} --socket {name}.sock"))
    });
    for (name, _, _, cause) in hosts {
        let ran = cluster.run(&format!("unset MUSTER_DIR; SLURM_CONF={name}.conf muster doctor"));
        let first = ran.out.lines().next().unwrap_or_default();
        assert!(first.starts_with("FAIL  this host") && first.contains(cause), "{ran:?}");
        assert!(
            ran.code == 1 && !ran.out.contains("rebuild") && !ran.out.contains("ok  "),
            "{ran:?}"
        );
    }
}

/// Adds a login host. Commands use it with `SLURM_CONF=NAME.conf`.
fn login_host(cluster: &Cluster, name: &str, role: &str) -> BackgroundProcess {
    cluster.sh(&format!(
        "muster token {name} --role {role} | muster join - --name {name} --state {name}
         echo MusterSocket={name}.sock >{name}.conf"
    ));
    cluster.daemon(&format!("muster agent --no-jobs --state {name} --socket {name}.sock"))
}

fn a_revoked_host_is_shut_out_until_it_joins_again() {
    let cluster = Cluster::start();
    let agent = login_host(&cluster, "desk", "node");
    cluster.sh("SLURM_CONF=desk.conf sbatch -H --wrap true; muster revoke desk");
    let attempt = || cluster.run("MUSTER_TIMEOUT=0 SLURM_CONF=desk.conf squeue").err;
    wait_for(true, || attempt().contains("the certificate of desk has been revoked"));
    drop(agent);
    let _agent = login_host(&cluster, "desk", "node");
    assert_eq!(cluster.sh("SLURM_CONF=desk.conf squeue -h -o %i"), "1");
    assert!(cluster.run("muster revoke typo").err.contains("there is no host typo"));
}

fn only_a_console_changes_the_configuration_and_the_hosts() {
    let cluster = Cluster::start();
    let _agents = [login_host(&cluster, "node", "node"), login_host(&cluster, "desk", "console")];
    cluster.sh("echo Prolog=/bin/true >>slurm.conf");
    for command in ["token x --role controller", "revoke n2", "config apply slurm.conf"] {
        let refused = cluster.run(&format!("SLURM_CONF=node.conf muster {command}"));
        assert!(refused.code == 1 && refused.err.contains("console"), "{refused:?}");
        cluster.sh(&format!("SLURM_CONF=desk.conf muster {command}"));
    }
}

fn controllers_go_from_three_to_five_to_one() {
    let cluster = Cluster::start();
    let voters =
        || cluster.run("muster status | awk '/leader|follower/ {print $1}' | sort | xargs").out;
    let job = cluster.started("", "true");
    let _more = ["ctl4", "ctl5"].map(|name| {
        cluster.sh(&format!(
            "muster token {name} --role controller |
             muster join - --name {name} --state {name} --address {}",
            free_address()
        ));
        cluster.daemon(&format!("muster controller --state {name}"))
    });
    wait_for("ctl1 ctl2 ctl3 ctl4 ctl5", voters);
    cluster.sh("muster revoke 'ctl[1-2]'");
    wait_for("ctl3 ctl4 ctl5", voters);
    cluster.sh("muster revoke 'ctl[3-4]'");
    wait_for("ctl5", voters);
    assert_eq!(cluster.run("muster revoke ctl5").code, 1);
    cluster.sh(&format!("touch go; muster wait {job}; sbatch -W --wrap true; muster log verify"));
}
