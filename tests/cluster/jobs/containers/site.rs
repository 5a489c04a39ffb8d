//! A cluster for containers, with an image that is built on the spot and a registry on loopback.
//!
//! The nodes use enroot if it is on the path, with `ENROOT_ALLOW_HTTP` in its configuration.

use std::fs;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use crate::jobs::steps_mpi;
use crate::support::trials::TestNeeds;
use crate::support::{
    BackgroundProcess, Cluster, CommandOutput, MUSTER, free_address, source, wait_for,
};

/// `nobody`, since enroot and Apptainer need a user with a name.
pub const USER: u32 = 65534;
pub const PASSWORD: &str = "hush-password";
/// `ann` with that password, for the registry and for skopeo.
const HASHED: &str = "ann:$2b$04$lDjtHVEQP2qQR/nGURxex.zuL39UOWAGHdkvzfOz7jf9Ujaw7I6oK";
const ENCODED: &str = "YW5uOmh1c2gtcGFzc3dvcmQ=";
const TOOLS: &[&str] = &["docker-registry", "mksquashfs", "runc", "skopeo", "umoci", "unshare"];
const NODES: &str = "KillWait=20\nDefMemPerCPU=1000\nSlurmdParameters=config_overrides\n\
    NodeName=n[1-2] CPUs=64 RealMemory=200000 Gres=gpu:2\nPartitionName=main Nodes=ALL Default=YES";

pub fn has_containers() -> bool {
    let mut unshare = Command::new("unshare");
    unshare.args(["-Urm", "true"]).uid(USER).gid(USER);
    TestNeeds::Programs(TOOLS).is_met() && unshare.status().is_ok_and(|it| it.success())
}

pub struct ContainerSite {
    pub cluster: Cluster,
    _registry: Option<BackgroundProcess>,
}

impl ContainerSite {
    pub fn start() -> Self {
        Self::prepare(false).started("", "")
    }

    /// Builds `image.sqsh`, with the MPI program `sum` if asked.
    pub fn prepare(with_mpi: bool) -> Self {
        let cluster = Cluster::unstarted();
        if with_mpi {
            fs::write(cluster.path("sum.c"), steps_mpi::PROGRAM).unwrap();
            cluster.sh("mpicc.openmpi sum.c -o sum");
        }
        cluster.sh(&format!(
            "{:?}; install -d -m 1777 data; install -d -o {USER} -g {USER} home
             ln -s /dev/full gpu0; ln -s /dev/random gpu1; echo \"Name=gpu File=$PWD/gpu[0-1]\" >gres.conf",
            source("tests/cluster/jobs/containers/build-image")
        ));
        Self { cluster, _registry: None }
    }

    /// `parameters` go on after `ContainerParameters`, and `variables` are the daemons'.
    pub fn started(self, parameters: &str, variables: &str) -> Self {
        let [data, cdi] = ["data", "cdi"].map(|it| self.cluster.path(it).display().to_string());
        let conf =
            format!("{NODES}\nContainerParameters=data_path={data},cdi_path={cdi}{parameters}");
        fs::write(self.cluster.path("slurm.conf"), conf).unwrap();
        self.cluster.sh(&format!("{variables} '{MUSTER}' up --conf slurm.conf"));
        self
    }

    /// Starts a registry that asks for a password, and pushes the image as `app:1`. Returns the
    /// registry's address and the image's digest.
    pub fn serve_image(&mut self) -> (String, String) {
        let address = free_address();
        let at = |name| self.cluster.path(name).display().to_string();
        let config = format!(
            "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: {}}}}}\n\
             auth: {{htpasswd: {{realm: test, path: {}}}}}",
            at("registry"),
            at("htpasswd")
        );
        fs::write(at("registry.yml"), config).unwrap();
        fs::write(at("htpasswd"), HASHED).unwrap();
        self._registry = Some(self.cluster.daemon("docker-registry serve registry.yml"));
        wait_for(true, || TcpStream::connect(&address).is_ok());
        let digest = self.cluster.sh(&format!(
            "tar -C root -cf layer.tar .; umoci init --layout oci; umoci new --image oci:app
             umoci raw add-layer --image oci:app layer.tar
             umoci config --image oci:app --config.entrypoint /bin/entry --config.workingdir /work \
                 --config.env PATH=/usr/bin --config.env A=image --config.env B=image
             skopeo copy -q -f v2s2 --dest-tls-verify=false --dest-creds ann:{PASSWORD} \
                 --digestfile digest oci:oci:app docker://{address}/app:1
             cat digest"
        ));
        self.log_in(&address);
        (address, digest)
    }

    /// Gives the user the registry's password, in each runtime's file.
    pub fn log_in(&self, address: &str) {
        self.sh(&format!(
            r#"cd; mkdir -p .config/containers .config/enroot
               echo '{{"auths": {{"{address}": {{"auth": "{ENCODED}"}}}}}}' >.config/containers/auth.json
               printf '[[registry]]\nlocation="{address}"\ninsecure=true\n' >.config/containers/registries.conf
               echo machine 127.0.0.1 login ann password {PASSWORD} >.config/enroot/.credentials"#
        ));
    }

    /// A shell of the user's.
    pub fn shell(&self, script: &str) -> Command {
        let mut shell = self.cluster.shell(script);
        shell.uid(USER).gid(USER).env("HOME", self.cluster.path("home"));
        shell
    }

    pub fn spawn(&self, script: &str) -> Child {
        self.shell(script).spawn().unwrap()
    }

    pub fn run(&self, script: &str) -> CommandOutput {
        CommandOutput::of(&mut self.shell(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&format!("set -eo pipefail\n{script}")).of_success(script)
    }

    /// Runs a script that must fail, and say this.
    #[track_caller]
    pub fn refuses(&self, script: &str, message: &str) {
        let ran = self.run(script);
        assert!(ran.code != 0 && ran.err.contains(message), "{script}: {ran:?}");
    }

    /// Waits for the jobs to end. They must leave no file but cached layers, and no node drained.
    #[track_caller]
    pub fn assert_clean(&self) {
        wait_for("", || self.cluster.sh("squeue -h"));
        let left = self.cluster.sh("find data -mindepth 1 -maxdepth 2
             find . -name '*pyxis_*' -prune -print -o -path './home/.cache/*' -type f -print |
                 grep -Ev '/[0-9a-f]{64}$' || true");
        assert_eq!(left, "");
        assert_eq!(self.cluster.sh("sinfo -h -o %T"), "idle");
    }
}

/// Stands before a registry, and stops passing on an answer in the middle of a layer. Returns its own
/// address, and a channel that tells of each such stop.
pub fn stalling_proxy(registry: String) -> (String, Receiver<()>) {
    const PASSED_BYTES: u64 = 200_000;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (stalled, stalls) = channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Ok(mut server) = TcpStream::connect(&registry) else { return };
            let mut answers = server.try_clone().unwrap().take(PASSED_BYTES);
            let (mut back, stalled) = (client.try_clone().unwrap(), stalled.clone());
            thread::spawn(move || io::copy(&mut client, &mut server));
            thread::spawn(move || match io::copy(&mut answers, &mut back) {
                Ok(PASSED_BYTES) => stalled.send(()).unwrap_or_default(),
                _ => drop(back.shutdown(std::net::Shutdown::Both)),
            });
        }
    });
    (address, stalls)
}
