//! Compiles every `.proto` file under `muster/`, with no `protoc`.

/// A `oneof` takes as much memory as its largest variant, wherever it is kept or moved. These would
/// make every event and order five to ten times larger.
const BOXED: [&str; 13] = [
    ".muster.v1.Event.kind.configured",
    ".muster.v1.Event.kind.job_imported",
    ".muster.v1.Event.kind.job_revived",
    ".muster.v1.Event.kind.job_submitted",
    ".muster.v1.Event.kind.job_updated",
    ".muster.v1.Event.kind.step_started",
    ".muster.v1.JobSpec.container",
    ".muster.v1.Order.kind.launch",
    ".muster.v1.Outcome.container",
    ".muster.v1.Outcome.curves",
    ".muster.v1.Outcome.first_failure",
    ".muster.v1.TaskOptions.container",
    ".muster.v1.TaskOptions.srun_files",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=muster");
    let mut files = std::fs::read_dir("muster")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true).open_files(&files)?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    let descriptors = compiler.include_source_info(false).encode_file_descriptor_set();
    std::fs::write(out.join("descriptors"), descriptors)?;
    BOXED
        .into_iter()
        .fold(tonic_prost_build::configure(), |builder, field| builder.boxed(field))
        .bytes(".")
        .btree_map(".")
        .type_attribute(".muster.v1", "#[derive(serde::Serialize, serde::Deserialize)]")
        .type_attribute(".muster.raft.Member", "#[derive(serde::Serialize, serde::Deserialize)]")
        .compile_fds(compiler.include_source_info(true).file_descriptor_set())?;
    Ok(())
}
