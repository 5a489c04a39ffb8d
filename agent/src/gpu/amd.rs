//! Finds AMD's GPUs in sysfs, where their driver lists them in the order that ROCm counts them.

use std::fs;
use std::path::Path;

use super::Gpu;

/// The GPUs among the driver's nodes. The others are CPUs.
pub fn survey(sysfs: &Path) -> Vec<Gpu> {
    let nodes = sysfs.join("class/kfd/kfd/topology/nodes");
    let all =
        (0..).map_while(|node| fs::read_to_string(nodes.join(format!("{node}/properties"))).ok());
    all.filter_map(|properties| describe(sysfs, &properties)).collect()
}

fn describe(sysfs: &Path, properties: &str) -> Option<Gpu> {
    let property = |name: &str| {
        let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
        pairs.find(|(known, _)| *known == name)?.1.trim().parse::<u64>().ok()
    };
    property("simd_count").filter(|count| *count > 0)?;
    let render = format!("renderD{}", property("drm_render_minor")?);
    let read = |file: &str| {
        let text = fs::read_to_string(sysfs.join(format!("class/drm/{render}/device/{file}")));
        text.ok().map(|text| text.trim().to_owned())
    };
    let (domain, location) = (property("domain").unwrap_or(0), property("location_id")?);
    let busy = read("gpu_busy_percent").and_then(|text| text.parse().ok());
    Some(Gpu {
        // The partitions of one GPU have the same id.
        uuid: format!("GPU-{:016x}-{render}", property("unique_id").unwrap_or(0)),
        name: read("product_name").unwrap_or_default(),
        files: vec![Path::new("/dev/dri").join(&render)],
        pci_address: format!("{domain:04x}:{:02x}:{:02x}.0", location >> 8, location >> 3 & 0x1f),
        load: busy.zip(read("mem_info_vram_used").and_then(|text| text.parse().ok())),
        ..Gpu::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_with_compute_units_is_a_gpu() {
        let sysfs = tempfile::tempdir().unwrap();
        let gpu =
            "simd_count 440\nlocation_id 49408\ndomain 0\ndrm_render_minor 129\nunique_id 255\n";
        let files = [
            (
                "kfd/kfd/topology/nodes/0/properties",
                "simd_count 0\ndrm_render_minor 0\nlocation_id 0\n",
            ),
            ("kfd/kfd/topology/nodes/1/properties", gpu),
            ("drm/renderD129/device/product_name", "AMD Instinct MI250X\n"),
            ("drm/renderD129/device/gpu_busy_percent", "40\n"),
            ("drm/renderD129/device/mem_info_vram_used", "4096\n"),
        ];
        for (name, text) in files {
            let path = sysfs.path().join("class").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let expected = Gpu {
            uuid: "GPU-00000000000000ff-renderD129".into(),
            name: "AMD Instinct MI250X".into(),
            files: vec!["/dev/dri/renderD129".into()],
            pci_address: "0000:c1:00.0".into(),
            load: Some((40, 4096)),
            ..Gpu::default()
        };
        assert_eq!(survey(sysfs.path()), [expected]);
    }
}
