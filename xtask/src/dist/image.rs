//! The image: one layer, with no base, in archives that OCI tools read.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use super::{LICENCES, NOTICES, VERSION, make_readable, tar};
use crate::architecture::Architecture;

/// The image for one architecture, as blobs in a folder.
pub struct Image {
    layout: PathBuf,
    /// The descriptors of its blobs.
    manifest: Value,
    config: Value,
    layer: Value,
}

impl Image {
    pub fn build(
        sh: &Shell,
        architecture: Architecture,
        prefix: &Path,
        work: &Path,
    ) -> Result<Self> {
        // The Dockerfile copies this folder too.
        let root = work.join("image");
        sh.copy_file(prefix.join("bin/viptrace"), sh.create_dir(root.join("usr/bin"))?)?;
        let doc = sh.create_dir(root.join("usr/share/doc/viptrace"))?;
        LICENCES.iter().try_for_each(|licence| sh.copy_file(licence, &doc))?;
        sh.copy_file(prefix.join(NOTICES), &doc)?;
        make_readable(sh, &root)?;
        // `report -` keeps its input there.
        cmd!(sh, "mkdir -m 1777 {root}/tmp").quiet().run()?;
        let packed = work.join("layer.tar");
        tar(sh, &root, &["tmp", "usr"], &packed)?;

        let layout = work.join("oci");
        let compressed = cmd!(sh, "gzip -nc {packed}").output()?.stdout;
        let layer = add_blob(sh, &layout, "layer.v1.tar+gzip", &compressed)?;
        let config = json!({
            "os": "linux",
            "architecture": architecture.name(),
            "config": {"Env": ["PATH=/usr/bin"], "Entrypoint": ["viptrace"]},
            "rootfs": {"type": "layers", "diff_ids": [digest(&sh.read_binary_file(&packed)?)]},
            "history": [{"created_by": "cargo xtask dist"}],
        });
        let config = add_blob(sh, &layout, "config.v1+json", config.to_string().as_bytes())?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": media_type("manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let mut manifest =
            add_blob(sh, &layout, "manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = json!({"os": "linux", "architecture": architecture.name()});
        Ok(Self { layout, manifest, config, layer })
    }

    /// Writes an archive of this image alone, which `docker load` reads too.
    pub fn pack(&self, sh: &Shell, archive: &Path) -> Result<()> {
        let place = |blob: &Value| blob["digest"].as_str().map(path);
        let for_docker = json!([{
            "Config": place(&self.config),
            "RepoTags": [name()],
            "Layers": [place(&self.layer)],
        }]);
        sh.write_file(self.layout.join("manifest.json"), for_docker.to_string())?;
        write_index(sh, &self.layout, self.manifest.clone())?;
        tar(sh, &self.layout, &["oci-layout", "index.json", "manifest.json", "blobs"], archive)
    }
}

/// Writes an archive in which one name stands for all the images, and a node picks its own.
pub fn pack_together(sh: &Shell, images: &[Image], layout: &Path, archive: &Path) -> Result<()> {
    let manifests: Vec<&Value> = images.iter().map(|image| &image.manifest).collect();
    let index = json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": manifests});
    write_index(sh, layout, add_blob(sh, layout, "index.v1+json", index.to_string().as_bytes())?)?;
    for Image { layout: its, .. } in images {
        cmd!(sh, "cp -r {its}/blobs {layout}").quiet().run()?;
    }
    tar(sh, layout, &["oci-layout", "index.json", "blobs"], archive)
}

/// With a name that has no host, a node would ask a public registry for a privileged pod's image.
fn name() -> String {
    format!("localhost/viptrace:{VERSION}")
}

/// Makes `layout` an OCI layout in which the image's name stands for the blob of `descriptor`.
fn write_index(sh: &Shell, layout: &Path, mut descriptor: Value) -> Result<()> {
    descriptor["annotations"] = json!({
        "org.opencontainers.image.ref.name": VERSION,
        "io.containerd.image.name": name(),
    });
    let index = json!({"schemaVersion": 2, "manifests": [descriptor]});
    sh.write_file(layout.join("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    Ok(sh.write_file(layout.join("index.json"), index.to_string())?)
}

/// Stores a blob, and gives its descriptor.
fn add_blob(sh: &Shell, layout: &Path, kind: &str, bytes: &[u8]) -> Result<Value> {
    let digest = digest(bytes);
    sh.write_file(layout.join(path(&digest)), bytes)?;
    Ok(json!({"mediaType": media_type(kind), "digest": digest, "size": bytes.len()}))
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

fn path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}
