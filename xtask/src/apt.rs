//! Unpacks Debian's packages into a folder. Installing them would start their services.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{architecture::Architecture, setup};

/// A set of package lists.
pub struct Apt {
    options: Vec<String>,
}

impl Apt {
    /// The machine's own lists.
    pub fn of_machine(sh: &Shell) -> Result<Self> {
        setup::update_package_lists(sh)?;
        Ok(Self { options: Vec::new() })
    }

    /// The lists of another release or architecture, from the machine's own mirror. They are kept in
    /// `folder`, and the machine's are left alone.
    pub fn private(
        sh: &Shell,
        folder: &Path,
        release: &str,
        architecture: Architecture,
    ) -> Result<Self> {
        setup::update_package_lists(sh)?;
        let mirrors = cmd!(sh, "apt-get indextargets --format $(REPO_URI)")
            .args(["Identifier: Packages", "Label: Debian"])
            .read()?;
        let mirror = mirrors.lines().next().context("apt has no mirror of Debian")?;
        sh.write_file(folder.join("sources.list"), format!("deb {mirror} {release} main\n"))?;
        sh.write_file(folder.join("status"), "")?;
        sh.create_dir(folder.join("lists/partial"))?;
        let (folder, architecture) = (folder.display(), architecture.name());
        let options = [
            format!("Dir::Etc::SourceList={folder}/sources.list"),
            "Dir::Etc::SourceParts=-".into(),
            format!("Dir::State::Lists={folder}/lists"),
            format!("Dir::State::Status={folder}/status"),
            format!("Dir::Cache={folder}"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "Acquire::Check-Valid-Until=false".into(),
        ];
        let options = options.map(|option| format!("-o{option}")).to_vec();
        cmd!(sh, "apt-get update -qq").args(&options).quiet().run()?;
        Ok(Self { options })
    }

    /// The packages that installing `packages` would add, those among them.
    pub fn with_dependencies(&self, sh: &Shell, packages: &[&str]) -> Result<Vec<String>> {
        let plan = cmd!(sh, "apt-get install --simulate --no-install-recommends {packages...}");
        let plan = plan.args(&self.options).read()?;
        let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(Into::into).collect())
    }

    /// The kernel package that `package` depends on.
    pub fn kernel_of(&self, sh: &Shell, package: &str) -> Result<String> {
        let depends = cmd!(sh, "apt-cache depends {package}").args(&self.options).read()?;
        let mut words = depends.split_whitespace().skip(1);
        let image = words.find(|word| word.starts_with("linux-image-"));
        Ok(image.with_context(|| format!("{package} names no kernel"))?.into())
    }

    /// Puts the packages' files under `root`.
    pub fn unpack(&self, sh: &Shell, packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
        let debs = sh.create_dir(root.join("debs"))?;
        let _in_debs = sh.push_dir(&debs);
        let packages = packages.iter().map(AsRef::as_ref);
        let download = cmd!(sh, "apt-get download -qq {packages...}").args(&self.options);
        download.quiet().ignore_stderr().run()?;
        for deb in sh.read_dir(&debs)? {
            let script = "dpkg --fsys-tarfile \"$0\" | tar -xC \"$1\" --keep-directory-symlink \
                --exclude=./etc --exclude=./var --exclude='*/drivers/gpu' --exclude='*/sound'";
            cmd!(sh, "sh -ec {script} {deb} {root}").quiet().run()?;
        }
        Ok(sh.remove_path(debs)?)
    }
}
