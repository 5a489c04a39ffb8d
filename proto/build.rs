//! Compiles every `.proto` file under `muster/`, with no `protoc`.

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
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .type_attribute(".muster.v1", "#[derive(serde::Serialize, serde::Deserialize)]")
        .type_attribute(".muster.raft.Member", "#[derive(serde::Serialize, serde::Deserialize)]")
        .compile_fds(compiler.include_source_info(true).file_descriptor_set())?;
    Ok(())
}
