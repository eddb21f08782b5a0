//! `cargo xtask dist`: the tarballs, the .debs and the image archives, with their checksums.

mod deb;
mod image;
mod notices;
pub mod programs;

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use self::{
    image::Image,
    programs::{Builder, PROGRAMS},
};
use crate::{architecture::Architecture, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Each shell, and where it looks under `share`.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/viptrace"),
    ("fish", "fish/vendor_completions.d/viptrace.fish"),
    ("zsh", "zsh/site-functions/_viptrace"),
];
const LICENCES: [&str; 3] = ["LICENSE-MIT", "LICENSE-APACHE", "tracer-ebpf/LICENSE-GPL"];
const NOTICES: &str = "share/doc/viptrace/THIRD-PARTY-NOTICES";

#[derive(Default, clap::Args)]
pub struct Dist {
    /// Only for this machine's architecture, which needs no cross compiler
    #[arg(long)]
    native: bool,
    /// Pack this machine's programs from this folder, and build nothing
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Dist {
    /// Gives the folder of the packages.
    pub fn run(&self, sh: &Shell) -> Result<PathBuf> {
        let native = Architecture::native()?;
        let own = match &self.programs {
            Some(folder) => std::path::absolute(folder)?,
            None => Builder::new(sh, native)?.build(sh)?,
        };
        let mut builds = vec![(native, own.clone())];
        if self.is_for_both() {
            builds.push((native.other(), Builder::new(sh, native.other())?.build(sh)?));
        }
        let out = std::path::absolute(self.out.clone().unwrap_or(target_dir(sh).join("dist")))?;
        let staging = out.join("staging");
        sh.remove_path(&staging)?;

        let (mut files, mut images) = (Vec::new(), Vec::new());
        for (architecture, programs) in builds {
            let name = format!("viptrace-{VERSION}-linux-{}", architecture.name());
            let prefix = staging.join(&name);
            add_programs(sh, architecture, &programs, &prefix)?;
            add_documents(sh, architecture, &own, &prefix)?;
            let made =
                [format!("{name}.tar.gz"), deb_name(architecture), format!("{name}.oci.tar")];
            let [tarball, deb, archive] = made.each_ref().map(|file| out.join(file));
            tar(sh, &staging, &[&name], &tarball)?;
            let work = staging.join(architecture.name());
            deb::build(sh, architecture, &prefix, &work.join("deb"), &deb)?;
            let image = Image::build(sh, architecture, &prefix, &work)?;
            image.pack(sh, &archive)?;
            files.extend(made);
            images.push(image);
        }
        if self.is_for_both() {
            let name = format!("viptrace-{VERSION}.oci.tar");
            image::pack_together(sh, &images, &staging.join("oci"), &out.join(&name))?;
            files.push(name);
        }

        let _in_out = sh.push_dir(&out);
        sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {files...}").read()? + "\n")?;
        println!("The packages are in {}", out.display());
        Ok(out)
    }

    /// Whether it builds for both architectures.
    pub fn is_for_both(&self) -> bool {
        !self.native && self.programs.is_none()
    }
}

pub fn deb_name(architecture: Architecture) -> String {
    format!("viptrace_{VERSION}_{}.deb", architecture.name())
}

/// Fills `bin` under `prefix`, which stands for `/usr` or `/usr/local`.
fn add_programs(
    sh: &Shell,
    architecture: Architecture,
    programs: &Path,
    prefix: &Path,
) -> Result<()> {
    let (bin, strip) = (sh.create_dir(prefix.join("bin"))?, architecture.tool("strip"));
    for (_, name) in PROGRAMS {
        cmd!(sh, "{strip} -o {bin}/{name} {programs}/{name}").quiet().run()?;
    }
    Ok(())
}

/// Fills `share` under `prefix`. The programs in `bin`, which are this machine's, write the man pages.
fn add_documents(sh: &Shell, architecture: Architecture, bin: &Path, prefix: &Path) -> Result<()> {
    let share = prefix.join("share");
    let man = sh.create_dir(share.join("man/man1"))?;
    for (_, name) in PROGRAMS {
        cmd!(sh, "{bin}/{name} man {man}").quiet().run()?;
    }
    cmd!(sh, "gzip -9nr {man}").quiet().run()?;
    for (shell, place) in COMPLETIONS {
        let script = cmd!(sh, "{bin}/viptrace completions {shell}").read()?;
        sh.write_file(share.join(place), script + "\n")?;
    }
    let doc = sh.create_dir(share.join("doc/viptrace"))?;
    cmd!(sh, "cp -r README.md docs deploy {LICENCES...} {doc}").quiet().run()?;
    sh.write_file(prefix.join(NOTICES), notices::gather(sh, architecture)?)?;
    make_readable(sh, prefix)
}

/// Whatever the builder's umask is.
fn make_readable(sh: &Shell, folder: &Path) -> Result<()> {
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {folder}").quiet().run()?)
}

/// The archive's name decides its compression.
fn tar(sh: &Shell, folder: &Path, members: &[&str], archive: &Path) -> Result<()> {
    let as_root = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner"];
    Ok(cmd!(sh, "tar {as_root...} -C {folder} -caf {archive} {members...}").quiet().run()?)
}
