//! What `cargo xtask dist` makes.

use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::{API, Lab, Node, Run, binary, kubernetes::succeed};

pub const IMAGE: &str = concat!("localhost/viptrace:", env!("CARGO_PKG_VERSION"));

/// The release under `cargo xtask test-dist`, and otherwise the debug build, packed the same way.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("LAB_DIST").map(PathBuf::from).unwrap_or_else(|| {
            let xtask = binary("xtask");
            let (programs, out) = (xtask.with_file_name(""), xtask.with_file_name("dist"));
            let mut dist = as_builder(&xtask);
            succeed(dist.args(["dist", "--programs"]).arg(programs).arg("--out").arg(&out));
            out
        })
    });
    &FOLDER
}

/// Tests run as root, and the files that a build makes must stay its user's.
pub fn as_builder(program: &Path) -> Command {
    let built = binary("viptrace").metadata().expect("it is built");
    let mut command = Command::new(program);
    command.uid(built.uid()).gid(built.gid());
    command
}

/// The package whose name ends so.
pub fn file(ending: &str) -> PathBuf {
    let sums = std::fs::read_to_string(folder().join("SHA256SUMS")).expect("checksums");
    let name = sums.split_whitespace().find(|word| word.ends_with(ending));
    folder().join(name.expect("a package of that kind"))
}

impl Lab {
    /// As [`Lab::viptrace`], where `program` is the command line that stands for viptrace.
    pub fn installed(&self, program: &[&str], node: &Node, arguments: &str) -> Command {
        let mut command = node.command(program[0]);
        command.args(&program[1..]).args(self.viptrace(node, arguments).get_args());
        command.current_dir(self.file("")).env("HOME", self.file(""));
        command
    }
}

pub fn broken_lab() -> Lab {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab
}

#[track_caller]
pub fn finds_the_fault(lab: &Lab, program: &Path) {
    let program = program.to_str().expect("a UTF-8 path");
    let run = Run::of(lab.installed(&[program], &lab.n1, "check -o json"));
    run.expect("vip_not_translated", &["default/kubernetes"]);
    run.expect_end("broken", 1);
}

/// Runs a script in the lab's folder, with the package whose name ends so as `$package`.
#[track_caller]
pub fn with_package(lab: &Lab, ending: &str, script: &str) -> String {
    let (folder, package) = (lab.file(""), file(ending));
    lab.outside.sh(&format!("cd '{}'; package='{}'; {script}", folder.display(), package.display()))
}

/// Follows the archive's index to its layer, and unpacks that in `root`. Gives its configuration.
pub fn unpack_image(lab: &Lab) -> Value {
    let sh = |script: &str| with_package(lab, ".oci.tar", script);
    let read =
        |path: &str| serde_json::from_str::<Value>(&sh(&format!("cat {path}"))).expect("JSON");
    let blob = |descriptor: &Value| {
        let hash = descriptor["digest"].as_str().and_then(|digest| digest.strip_prefix("sha256:"));
        let hash = hash.expect("a SHA-256 digest");
        let path = format!("blobs/sha256/{hash}");
        assert!(sh(&format!("sha256sum {path}")).starts_with(hash));
        assert_eq!(descriptor["size"], lab.file(&path).metadata().expect("the blob").len());
        path
    };
    sh("tar -xf \"$package\"");
    let manifest = read(&blob(&read("index.json")["manifests"][0]));
    let (config, layer) = (blob(&manifest["config"]), blob(&manifest["layers"][0]));
    assert_eq!(
        read("manifest.json"),
        json!([{"Config": config, "Layers": [layer], "RepoTags": [IMAGE]}])
    );
    let hash = sh(&format!("mkdir root; tar -xf {layer} -C root; zcat {layer} | sha256sum"));
    let config = read(&config);
    assert_eq!(config["rootfs"]["diff_ids"], json!([format!("sha256:{}", &hash[..64])]));
    config
}
