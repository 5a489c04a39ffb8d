//! `muster rest`, through `curl`.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{BackgroundProcess, Cluster, free_address, wait_for};

crate::tests! {
    Programs(&["curl"]): every_route_refuses_a_bad_token,
    Programs(&["curl"]): a_job_is_submitted_changed_and_cancelled_through_a_failover,
    Programs(&["curl"]): a_token_has_its_users_rights_and_no_more,
    Programs(&["curl"]): accounts_are_added_read_changed_and_removed,
    Programs(&["curl"]): bad_requests_are_refused_and_long_answers_are_whole,
    Programs(&["curl"]): only_loopback_goes_without_tls,
}

const NOBODY: u32 = 65534;

struct Api {
    _server: BackgroundProcess,
    cluster: Cluster,
    address: String,
    token: String,
}

fn token(cluster: &Cluster, options: &str) -> String {
    cluster.sh(&format!("scontrol token {options}")).strip_prefix("SLURM_JWT=").unwrap().into()
}

impl Api {
    fn start() -> Self {
        let cluster = Cluster::start();
        let address = free_address();
        let server = cluster.daemon(&format!("muster rest --listen {address}"));
        wait_for(true, || TcpStream::connect(&address).is_ok());
        Self { _server: server, token: token(&cluster, ""), cluster, address }
    }

    fn send(&self, token: &str, method: &str, url: &str, options: &str) -> (u16, Value) {
        let text = self.cluster.sh(&format!(
            "curl -sS -w '%{{http_code}}' -X {method} -H 'X-SLURM-USER-TOKEN: {token}' {options} 'http://{}{url}'",
            self.address
        ));
        let (body, status) = text.split_at(text.len() - 3);
        (status.parse().unwrap(), serde_json::from_str(body).unwrap())
    }

    /// `request` is a method and a path without its version, such as `GET slurm/jobs`.
    fn ask_as(&self, token: &str, request: &str, body: Value) -> (u16, Value) {
        let (method, path) = request.split_once(' ').unwrap();
        std::fs::write(self.cluster.path("body"), body.to_string()).unwrap();
        self.send(
            token,
            method,
            &format!("/{}", path.replacen('/', "/v0.0.42/", 1)),
            "--json @body",
        )
    }

    #[track_caller]
    fn ask(&self, request: &str, body: Value) -> Value {
        let (status, answer) = self.ask_as(&self.token, request, body);
        assert_eq!((status, &answer["errors"], &answer["warnings"]), (200, &json!([]), &json!([])));
        answer
    }

    #[track_caller]
    fn get(&self, path: &str, pointer: &str) -> Value {
        self.ask(&format!("GET {path}"), Value::Null).pointer(pointer).cloned().unwrap_or_default()
    }

    fn job(&self, more: Value) -> Value {
        let mut job = json!({
            "script": "#!/bin/sh\n#SBATCH --nonsense\necho $WORD $1 $(id -u) $(umask); exec sleep 300",
            "argv": ["script", "first"],
            "environment": ["WORD=hello", "PATH=/usr/bin:/bin"],
            "current_working_directory": self.cluster.path(""),
        });
        job.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json!({"job": job})
    }
}

fn every_route_refuses_a_bad_token() {
    let api = Api::start();
    let expired = token(&api.cluster, "lifespan=1");
    let foreign = token(&Cluster::start(), "");
    let nobodys = token(&api.cluster, "username=nobody");
    let (roots_claims, _) = api.token.rsplit_once('.').unwrap();
    let altered = format!("{roots_claims}.{}", nobodys.rsplit_once('.').unwrap().1);
    wait_for(401, || api.send(&expired, "GET", "/openapi/v3", "").0);
    let (_, document) = api.send(&api.token, "GET", "/openapi/v3", "");
    let mut routes = vec![("GET".to_owned(), "/openapi/v3".to_owned())];
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.split_once('{').map_or(path.clone(), |(start, _)| format!("{start}1"));
        routes.extend(
            methods.as_object().unwrap().keys().map(|method| (method.to_uppercase(), path.clone())),
        );
    }
    assert!(routes.len() > 40);
    for (method, path) in routes {
        for token in ["", &expired, &altered, &foreign] {
            let (status, answer) = api.send(token, &method, &path, "");
            assert_eq!(
                (status, &answer["meta"]["slurm"]["cluster"]),
                (401, &json!("")),
                "{method} {path}"
            );
        }
        let (status, answer) = api.send(&api.token, &method, &path, "");
        assert!(
            status == 200
                || status == 400
                || answer["errors"][0]["error_number"].as_i64() >= Some(2000) && status == 404,
            "{method} {path} {answer}"
        );
    }
    assert!(!api.cluster.sh("muster log show --json").contains(&api.token));
}

fn a_job_is_submitted_changed_and_cancelled_through_a_failover() {
    let api = Api::start();
    let job = api
        .job(json!({"hold": true, "time_limit": {"set": true, "number": 9}, "cpus_per_task": 2}));
    assert_eq!(api.ask("POST slurm/job/submit", job)["job_id"], 1);
    assert_eq!(
        api.get("slurm/jobs/state/", "/jobs"),
        json!([{"job_id": "1", "state": ["PENDING"]}])
    );
    api.cluster.kill(&api.cluster.leader());
    api.ask("POST slurm/job/1", json!({"name": "renamed", "time_limit": 5, "hold": false}));
    wait_for("hello first 0 0022", || api.cluster.read("slurm-1.out"));
    assert_eq!(api.cluster.sh("squeue -h -o '%j %l %C'"), "renamed 5:00 2");
    assert_eq!(api.get("slurm/job/1", "/jobs/0/job_state"), json!(["RUNNING"]));
    assert_eq!(api.ask("DELETE slurm/job/1", Value::Null)["status"], json!([]));
    wait_for(json!(["CANCELLED"]), || api.get("slurmdb/job/1", "/jobs/0/state/current"));
    let (status, answer) = api.ask_as(&api.token, "GET slurm/job/77", Value::Null);
    assert_eq!((status, &answer["errors"][0]["error_number"]), (404, &json!(2017)));
}

fn a_token_has_its_users_rights_and_no_more() {
    let api = Api::start();
    let roots = api.cluster.submit("-H --wrap true");
    let token = token(&api.cluster, "username=nobody");
    let ask = |request: &str, body| api.ask_as(&token, request, body);
    assert_eq!(ask("POST slurm/job/submit", api.job(json!({"hold": true}))).1["job_id"], 2);
    assert_eq!(api.cluster.sh("squeue -h -j 2 -o %u"), "nobody");
    assert!(api.cluster.sh("muster log show --job 2").contains("nobody"));
    assert_eq!(
        ask(&format!("DELETE slurm/job/{roots}"), Value::Null).1["status"][0]["error"]["code"],
        2002
    );
    assert_ne!(ask("POST slurm/node/n1", json!({"state": ["DRAIN"], "reason": "x"})).0, 200);
    assert_ne!(ask("POST slurmdb/accounts", json!({"accounts": [{"name": "mine"}]})).0, 200);
    assert_ne!(ask("POST slurm/job/submit", api.job(json!({"admin_comment": "free"}))).0, 200);
    assert_eq!(api.send(&token, "GET", "/openapi/v3", "-H 'X-SLURM-USER-NAME: root'").0, 401);
    assert_eq!(api.send(&api.token, "GET", "/openapi/v3", "-H 'X-SLURM-USER-NAME: absent'").0, 401);
    assert_ne!(api.cluster.run_as(NOBODY, "scontrol token username=root").code, 0);
    let (_, answer) =
        api.send(&api.token, "GET", "/slurm/v0.0.42/ping", "-H 'X-SLURM-USER-NAME: nobody'");
    assert_eq!(answer["meta"]["client"]["user"], "nobody");
    api.ask("POST slurm/node/n1", json!({"state": ["DRAIN"], "reason": "fan"}));
    assert_eq!(api.get("slurm/node/n1", "/nodes/0/reason"), "fan");
    api.ask("DELETE slurm/jobs", json!({"user_name": "nobody"}));
    assert_eq!(api.cluster.sh("squeue -h -o %i"), roots);
}

fn accounts_are_added_read_changed_and_removed() {
    let api = Api::start();
    let qos = json!({"name": "fast", "priority": 9, "flags": ["DENY_LIMIT"], "preempt": {"exempt_time": 90}});
    api.ask("POST slurmdb/qos", json!({"qos": [qos]}));
    api.ask(
        "POST slurmdb/accounts",
        json!({"accounts": [{"name": "lab", "description": "rocks"}]}),
    );
    let limits = json!({"maxjobs": {"set": true, "number": 3}, "grptres": [{"type": "cpu", "count": 8}], "qoslevel": ["fast"]});
    let condition = json!({"users": ["nobody"], "accounts": ["lab"], "association": limits});
    api.ask(
        "POST slurmdb/users_association",
        json!({"association_condition": condition, "user": {}}),
    );
    let shown =
        || api.cluster.sh("sacctmgr -nP show assoc user=nobody format=account,maxjobs,grptres,qos");
    assert_eq!(shown(), "lab|3|cpu=8|fast");
    assert_eq!(
        api.cluster.sh("sacctmgr -nP show qos fast format=prio,flags,preemptexempttime"),
        "9|DenyOnLimit|00:01:30"
    );
    // What is read can be written back.
    let mut associations = api.get("slurmdb/associations?user=nobody", "/associations");
    associations[0]["max"]["jobs"]["active"] = json!(4);
    api.ask("POST slurmdb/associations", json!({"associations": associations}));
    assert_eq!(shown(), "lab|4|cpu=8|fast");
    let fast = api.get("slurmdb/qos/fast", "/qos");
    api.ask("POST slurmdb/qos", json!({"qos": fast}));
    assert_eq!(api.get("slurmdb/qos/fast", "/qos"), fast);
    assert_eq!(
        api.get("slurmdb/user/nobody?with_assocs=true", "/users/0/associations/0/account"),
        "lab"
    );
    api.ask("DELETE slurmdb/association?account=lab&user=nobody", Value::Null);
    assert_eq!(shown(), "");
    assert_eq!(
        api.ask("DELETE slurmdb/account/lab", Value::Null)["removed_accounts"],
        json!(["lab"])
    );
}

fn bad_requests_are_refused_and_long_answers_are_whole() {
    let api = Api::start();
    let submit =
        |options: &str| api.send(&api.token, "POST", "/slurm/v0.0.42/job/submit", options).0;
    api.cluster.sh("head -c 17M /dev/zero >large");
    assert_eq!(
        [submit("--json '{'"), submit("--json '[]'"), submit("--json @large")],
        [400, 400, 413]
    );
    assert_eq!(api.send(&api.token, "GET", "/slurm/v0.0.40/jobs", "").0, 404);
    let ask = |more| api.ask_as(&api.token, "POST slurm/job/submit", api.job(more));
    assert_eq!(ask(json!({"partition": "none"})).1["errors"][0]["error_number"], 2000);
    assert_eq!(ask(json!({"environment": []})).0, 400);
    assert_eq!(ask(json!({"container": "/image"})).0, 400);
    let (_, answer) = ask(json!({"hold": true, "cpu_frequency": "high"}));
    assert!(answer["warnings"][0]["description"].as_str().unwrap().contains("cpu_frequency"));
    api.cluster.sh("for _ in {2..60}; do sbatch -H --wrap true; done");
    assert_eq!(api.get("slurm/jobs", "/jobs/59/job_id"), 60);
}

fn only_loopback_goes_without_tls() {
    let cluster = Cluster::start();
    assert!(cluster.run("muster rest --listen 0.0.0.0:0").err.contains("give --tls-cert"));
    let certified = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    std::fs::write(cluster.path("cert"), certified.cert.pem()).unwrap();
    std::fs::write(cluster.path("key"), certified.signing_key.serialize_pem()).unwrap();
    let address = free_address();
    let _server =
        cluster.daemon(&format!("muster rest --listen {address} --tls-cert cert --tls-key key"));
    let url = format!("https://{}/slurm/v0.0.42/ping", address.replace("127.0.0.1", "localhost"));
    let ping =
        format!("curl -4sf --cacert cert -H 'Authorization: Bearer {}' {url}", token(&cluster, ""));
    wait_for(true, || cluster.run(&ping).out.contains("\"pinged\":\"UP\""));
}
