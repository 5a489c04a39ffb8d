//! Reads the Container Device Interface's specifications, which say what a GPU needs in a container:
//! its driver's libraries, variables, and hooks for the runtime to run.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use muster_proto::v1::{ContainerMount, Site};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

use super::folders::entries;

/// A later folder's specification replaces an earlier one's of the same kind.
const DEFAULT_FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const GPU_KINDS: [&str; 3] = ["amd.com/gpu", "intel.com/gpu", "nvidia.com/gpu"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    kind: String,
    devices: Vec<Device>,
    /// What any of the devices needs.
    #[serde(default)]
    container_edits: DeviceEdits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    container_edits: DeviceEdits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceEdits {
    env: Vec<String>,
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: String,
    host_path: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: String,
    container_path: String,
    #[serde(default)]
    options: Vec<String>,
}

#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    #[serde(skip_serializing)]
    hook_name: String,
    #[serde(flatten)]
    command: BTreeMap<String, Value>,
}

impl DeviceEdits {
    /// What the GPUs need that this process's cgroup does not deny. `None` if no specification has one.
    pub fn of_reachable_gpus(site: &Site) -> Result<Option<Self>, String> {
        let configured = site.containers.as_ref().map_or("", |it| &it.cdi_path);
        let folders = if configured.is_empty() { &DEFAULT_FOLDERS[..] } else { &[configured] };
        let mut by_kind = BTreeMap::new();
        for folder in folders {
            let mut files = Vec::from_iter(entries(Path::new(folder)));
            files.retain(|file| file.extension().is_some_and(|it| it == "json" || it == "yaml"));
            files.sort();
            for file in files {
                let failed = |cause| format!("cannot read {}: {cause}", file.display());
                let found = fs::read_to_string(&file).map_err(|error| failed(error.to_string()))?;
                by_kind.extend(parse(&found).map_err(failed)?.map(|it| (it.kind.clone(), it)));
            }
        }
        // The cgroup answers `access` too, and that does not wake the GPU as `open` would.
        Ok(Self::select(by_kind.into_values(), |path| access(path, AccessFlags::R_OK)))
    }

    fn select(
        specifications: impl Iterator<Item = Specification>,
        probe: impl Fn(&str) -> nix::Result<()>,
    ) -> Option<Self> {
        let is_reachable = |edits: &Self| {
            let nodes = edits.device_nodes.iter();
            let found =
                Vec::from_iter(nodes.map(|it| probe(it.host_path.as_ref().unwrap_or(&it.path))));
            found.contains(&Ok(())) && !found.contains(&Err(Errno::EPERM))
        };
        let mut all = None::<Self>;
        for Specification { devices, container_edits, .. } in specifications {
            let devices = devices.into_iter().map(|device| device.container_edits);
            let chosen = Vec::from_iter(devices.filter(is_reachable));
            if !chosen.is_empty() {
                let all = all.get_or_insert_default();
                [container_edits].into_iter().chain(chosen).for_each(|edits| all.add(edits));
            }
        }
        all
    }

    /// A GPU is listed under several names, each with the same edits.
    fn add(&mut self, more: Self) {
        fn add_new<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
            for item in more {
                if !list.contains(&item) {
                    list.push(item);
                }
            }
        }
        add_new(&mut self.env, more.env);
        add_new(&mut self.mounts, more.mounts);
        add_new(&mut self.hooks, more.hooks);
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let entries = self.env.iter().filter_map(|entry| entry.split_once('='));
        entries.map(|(name, value)| (name.into(), value.into()))
    }

    /// The device nodes need no mounts, since a container has the node's `/dev`.
    pub fn mounts(&self) -> Vec<ContainerMount> {
        let mount = |mount: &Mount| ContainerMount {
            source: mount.host_path.clone(),
            target: mount.container_path.clone(),
            flags: mount.options.clone(),
        };
        self.mounts.iter().map(mount).collect()
    }

    /// By the point of the container's life at which they run, as OCI lists them.
    pub fn hooks(&self) -> BTreeMap<&str, Vec<&Hook>> {
        let mut hooks = BTreeMap::<_, Vec<_>>::new();
        self.hooks.iter().for_each(|hook| hooks.entry(&*hook.hook_name).or_default().push(hook));
        hooks
    }
}

/// Reads YAML, and so JSON too. Returns `None` for another kind of device than a GPU.
fn parse(text: &str) -> Result<Option<Specification>, String> {
    let documents = YamlLoader::load_from_str(text.trim_start_matches('\u{feff}'));
    let documents = documents.map_err(|error| error.to_string())?;
    let is_of_gpus = |it: &&Yaml| it["kind"].as_str().is_some_and(|kind| GPU_KINDS.contains(&kind));
    let read = |document| serde_json::from_value(as_json(document)).map_err(|it| it.to_string());
    documents.iter().find(is_of_gpus).map(read).transpose()
}

fn as_json(yaml: &Yaml) -> Value {
    match yaml {
        Yaml::String(text) | Yaml::Real(text) => text.as_str().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(truth) => (*truth).into(),
        Yaml::Array(items) => items.iter().map(as_json).collect(),
        Yaml::Hash(fields) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            given.filter_map(|(key, value)| Some((key.as_str()?, as_json(value)))).collect()
        }
        Yaml::Alias(_) | Yaml::Null | Yaml::BadValue => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TWO_GPUS: &str = r#"---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
- name: "0"
  containerEdits:
    env: [FIRST=1]
    deviceNodes: [{path: /dev/nvidia0}, {path: /dev/dri/card1}]
- name: "1"
  containerEdits:
    env: [SECOND=1]
    deviceNodes: [{path: /dev/nvidia1}]
- name: all
  containerEdits:
    env: [BOTH=1]
    deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia1}]
containerEdits:
  env:
  hooks:
  - {hookName: createContainer, path: /bin/hook, args: [hook, update-ldcache]}
  mounts:
  - {hostPath: /lib/libcuda.so.1, containerPath: /usr/lib/libcuda.so.1, options: [ro, bind]}
"#;

    #[test]
    fn a_container_gets_the_driver_and_the_gpus_that_its_cgroup_allows() {
        let read = || parse(TWO_GPUS).unwrap().into_iter();
        let probe = |path: &str| match path {
            "/dev/nvidia0" => Ok(()),
            "/dev/nvidia1" => Err(Errno::EPERM),
            _ => Err(Errno::EACCES),
        };
        let edits = DeviceEdits::select(read(), probe).unwrap();
        assert_eq!(edits.env, ["FIRST=1"]);
        assert_eq!(edits.mounts()[0].target, "/usr/lib/libcuda.so.1");
        let hook = json!({"path": "/bin/hook", "args": ["hook", "update-ldcache"]});
        assert_eq!(json!(edits.hooks()), json!({"createContainer": [hook]}));
        assert!(DeviceEdits::select(read(), |_| Err(Errno::EPERM)).is_none());
        assert!(parse(r#"{"kind": "example.com/fpga"}"#).unwrap().is_none());
    }
}
