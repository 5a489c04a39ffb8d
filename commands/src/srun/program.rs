//! What `srun` does with the program's own file: it copies it for `--bcast`, and sees which MPI it needs.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use elf::ElfStream;
use elf::abi::{DT_NEEDED, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::{JobView, StartStep};

use super::pmi::MpiType;
use crate::broadcast;
use crate::broadcast::Broadcast;

/// The starts of the names of MPI libraries, each with its makers and the interface that it needs.
const LIBRARIES: [(&str, &str, MpiType); 6] = [
    ("libmpi.so.40", "Open MPI", MpiType::Pmix),
    ("libmpi_mpifh.so", "Open MPI", MpiType::Pmix),
    ("libmpi_usempi", "Open MPI", MpiType::Pmix),
    ("libmpi.so.12", "MPICH or Intel MPI", MpiType::Pmi2),
    ("libmpich", "MPICH", MpiType::Pmi2),
    ("libmpifort.so", "MPICH or Intel MPI", MpiType::Pmi2),
];

fn work_dir(request: &StartStep) -> &Path {
    let options = request.spec.as_ref().and_then(|spec| spec.tasks.as_ref());
    Path::new(OsStr::from_bytes(options.map_or(&[][..], |options| &options.work_dir)))
}

/// The program's file, as a task on this host would find it.
fn find(request: &StartStep) -> Option<PathBuf> {
    let name = request.payload.as_ref()?.invocation.as_ref()?.arguments.first()?;
    let path = env::var_os("PATH").filter(|_| !name.contains(&b'/'));
    let folders = path.iter().flat_map(env::split_paths).chain([PathBuf::new()]);
    let mut files =
        folders.map(|folder| work_dir(request).join(folder).join(OsStr::from_bytes(name)));
    files.find(|file| file.is_file())
}

/// A warning, if the program's ranks would not find each other under `served`.
pub fn mpi_warning(request: &StartStep, served: MpiType) -> Option<String> {
    (served != MpiType::Pmix).then_some(())?;
    let file = find(request)?;
    let names = needed_libraries(&file)?;
    let is_needed = |start: &str| names.iter().any(|name| name.starts_with(start));
    let (_, maker, needed) = LIBRARIES.into_iter().find(|(start, ..)| is_needed(start))?;
    (needed != served).then(|| {
        let (file, option) = (file.display(), needed.name());
        format!("warning: {file} uses {maker}, which needs --mpi={option}; without it each task runs alone")
    })
}

fn needed_libraries(file: &Path) -> Option<Vec<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(file).ok()?).ok()?;
    let dynamic = elf.section_headers().iter().find(|section| section.sh_type == SHT_DYNAMIC)?;
    let names = *elf.section_headers().get(dynamic.sh_link as usize)?;
    let entries = elf.dynamic().ok()??.iter().filter(|entry| entry.d_tag == DT_NEEDED);
    let offsets = Vec::from_iter(entries.map(|entry| entry.d_val() as usize));
    let names = elf.section_data_as_strtab(&names).ok()?;
    offsets.into_iter().map(|offset| names.get(offset).ok().map(String::from)).collect()
}

/// Copies the program to the job's nodes, and makes the request run the copy.
pub async fn copy_to_nodes(
    connection: &ClusterConnection,
    job: &JobView,
    request: &mut StartStep,
    given: &Path,
) -> Result<(), Exit> {
    let source = &find(request).ok_or_else(|| Exit::error("--bcast cannot find the program"))?;
    let default = PathBuf::from(format!("slurm_bcast_{}.{}", job.id, std::process::id()));
    let given = if given.as_os_str().is_empty() { &default } else { given };
    let destination = &broadcast::destination(given, source, work_dir(request));
    let copy = Broadcast { source, destination, replaces: true, keeps_times: false };
    copy.send(connection, &Vec::from_iter(broadcast::targets(job))).await?;
    let words = request.payload.iter_mut().flat_map(|payload| &mut payload.invocation);
    let program = words.flat_map(|words| words.arguments.first_mut());
    program.for_each(|word| *word = Bytes::copy_from_slice(destination.as_os_str().as_bytes()));
    Ok(())
}
