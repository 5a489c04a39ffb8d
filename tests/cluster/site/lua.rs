//! `job_submit.lua` on real daemons: its process, its place in the configuration, and the log.
//! `tests/conformance/lua` compares what scripts do with Slurm.

use std::fs;
use std::process::Stdio;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Root: a_script_that_loops_errs_or_blocks_refuses_that_job_alone,
    Root: the_script_is_committed_and_only_administrators_read_it,
    Nothing: each_job_of_a_long_update_is_judged_once,
    Programs(&["cc"]): a_script_loads_a_module_written_in_c,
}

const DAEMON: u32 = 1;
const ADMITS_UPDATES: &str = "function slurm_job_modify() end";

fn with_script(script: &str) -> Cluster {
    let cluster = Cluster::with_settings("SubmitFilterTimeout=2");
    fs::write(cluster.path("job_submit.lua"), script).unwrap();
    cluster.sh("echo JobSubmitPlugins=lua >>slurm.conf; muster config apply");
    cluster
}

fn a_script_that_loops_errs_or_blocks_refuses_that_job_alone() {
    let cluster = with_script(&format!(
        "function slurm_job_submit(job) _G.job = job return load(job.comment or '')() end {ADMITS_UPDATES}"
    ));
    let sbatch = |code: &str| {
        let mut command = cluster.shell("sbatch -H --comment=\"$CODE\" --wrap true");
        command.env("CODE", code).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let said =
        |code: &str| String::from_utf8(sbatch(code).wait_with_output().unwrap().stderr).unwrap();
    // One process serves call after call, without rights, and what it prints is not its answer.
    let count = "n = (n or 0) + 1 print('noise') io.read() slurm.log_user('%d %d', n, io.popen('id -u'):read())";
    assert_eq!([said(count), said(count)], ["sbatch: 1 65534\n", "sbatch: 2 65534\n"]);

    let block = "os.execute('cd ' .. job.work_dir .. '; echo $$ >pid; exec sleep 600')";
    let mut slow = ["while true do pcall(function() while true do end end) end", block].map(sbatch);
    wait_for(false, || cluster.read("pid").is_empty());
    assert_eq!(said(""), "");
    for (code, cause) in [
        ("error('out of luck')", "out of luck"),
        ("return ('x'):rep(2e8)", "not enough memory"),
        ("os.exit(3)", "exit status: 3"),
        ("job.site_factor = 1", "it sets job_desc.site_factor, which is not supported"),
    ] {
        let said = said(code);
        assert!(said.contains(cause) && said.contains("submit filter failed"), "{code}: {said}");
    }
    for command in &mut slow {
        let said = std::io::read_to_string(command.stderr.take().unwrap()).unwrap();
        assert!(
            !command.wait().unwrap().success() && said.contains("no answer within 2 s"),
            "{said}"
        );
    }
    wait_for(false, || fs::exists(format!("/proc/{}/cwd", cluster.read("pid"))).unwrap());
    assert_eq!(said(""), "");
    assert_eq!(cluster.sh("squeue -h | wc -l"), "4");
}

fn the_script_is_committed_and_only_administrators_read_it() {
    let cluster = Cluster::start();
    let script = format!(
        "local site = require 'site'
        function slurm_job_submit(job)
          assert(job.name ~= 'bad', site.secret)
          job.time_limit, job.environment.TOKEN = site.minutes, site.secret
        end {ADMITS_UPDATES}"
    );
    fs::write(cluster.path("job_submit.lua"), script).unwrap();
    fs::write(cluster.path("site.lua"), "return {\n secret = 'swordfish' minutes = 7 }").unwrap();
    let checked =
        cluster.run("echo JobSubmitPlugins=lua >>slurm.conf; muster config check slurm.conf");
    assert!(checked.code == 1 && checked.err.contains("site.lua:2: '}' expected"), "{checked:?}");
    cluster
        .sh("sed -i 's/ minutes/, minutes/' site.lua; muster config apply; sed -i s/7/8/ site.lua");
    assert_eq!(cluster.sh("muster config apply"), "job_submit.lua module site: changed");

    // The next leader has the script without the files.
    cluster.sh("rm job_submit.lua site.lua");
    cluster.kill(&cluster.leader());
    let job = cluster.run_as(DAEMON, "sbatch --parsable -H --wrap true").out;
    assert_eq!(cluster.account(&job, "Timelimit"), "00:08:00");
    let logged = cluster.sh("muster log show -k job_submitted");
    assert!(logged.contains("the filter changed time_limit from null to 8"), "{logged}");
    assert!(logged.contains("changed environment") && !logged.contains("swordfish"), "{logged}");

    let refused = cluster.run_as(DAEMON, "sbatch -J bad --wrap true").err;
    assert!(refused.contains("raised an error") && !refused.contains("swordfish"), "{refused}");
    let filters =
        "muster log show --json -k configured | grep -o '\"lua_filter\":{[^}]*}' | tail -1";
    assert!(cluster.sh(filters).contains("\"site\""));
    let shown = cluster.run_as(DAEMON, filters).out;
    assert!(shown.starts_with("\"lua_filter\"") && shown.len() < 50, "{shown}");
    let compared =
        cluster.run_as(DAEMON, "echo return >job_submit.lua; muster config apply --dry-run");
    assert!(compared.out.contains("not compared"), "{compared:?}");
}

fn each_job_of_a_long_update_is_judged_once() {
    let cluster = with_script(
        "function slurm_job_submit() end
        function slurm_job_modify(job, record)
          if record.job_id == 280 then return slurm.ESLURM_DISABLED end
          job.comment = (record.comment or '') .. record.job_id
        end",
    );
    // Each component of a heterogeneous job is a job, so three commands make 300.
    cluster.sh("for i in 1 2 3; do sbatch -H -t 5 $(printf -- '-t 5 : %.0s' {1..99}) -t 5 --wrap true; done");
    let ran = cluster.run("scontrol update JobId=1,101,201 TimeLimit+=1");
    assert_eq!(ran.err, "Requested operation is presently disabled for job 280");
    let jobs = cluster.sh("squeue -h -o '%A %k %l'");
    let is_amended = |id: &u32| jobs.lines().any(|line| line == format!("{id} {id} 6:00"));
    assert_eq!(Vec::from_iter((1..=300).filter(|id| !is_amended(id))), [280], "{jobs}");
}

fn a_script_loads_a_module_written_in_c() {
    let cluster = with_script(&format!(
        "function slurm_job_submit(job)
          package.cpath = job.work_dir .. '/?.so'
          slurm.log_user('%d', (require 'answer'))
        end {ADMITS_UPDATES}"
    ));
    let module = "void lua_pushinteger(void *, long long);
        int luaopen_answer(void *lua) { lua_pushinteger(lua, 42); return 1; }";
    fs::write(cluster.path("answer.c"), module).unwrap();
    cluster.sh("cc -shared -fPIC -o answer.so answer.c");
    assert_eq!(cluster.run("sbatch -H --wrap true").err, "sbatch: 42");
}
