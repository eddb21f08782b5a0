//! The .deb: the tarball's files, and a systemd unit for `monitor`.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{VERSION, make_readable};
use crate::architecture::Architecture;

/// Each file of `deploy/debian`, and its place.
const FILES: [(&str, &str); 5] = [
    ("viptrace.service", "lib/systemd/system/viptrace.service"),
    ("viptrace.default", "etc/default/viptrace"),
    ("postinst", "DEBIAN/postinst"),
    ("prerm", "DEBIAN/prerm"),
    ("postrm", "DEBIAN/postrm"),
];

pub fn build(
    sh: &Shell,
    architecture: Architecture,
    prefix: &Path,
    root: &Path,
    deb: &Path,
) -> Result<()> {
    sh.create_dir(root)?;
    cmd!(sh, "cp -al {prefix} {root}/usr").quiet().run()?;
    // Debian's zsh looks there.
    let zsh = root.join("usr/share/zsh");
    std::fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    for (name, place) in FILES {
        cmd!(sh, "install -D -m 644 deploy/debian/{name} {root}/{place}").quiet().run()?;
    }
    let used = cmd!(sh, "du -sk {root}").read()?;
    let kibibytes = used.split_whitespace().next().context("du printed nothing")?;
    let control = format!(
        "{}Version: {VERSION}\nArchitecture: {}\nInstalled-Size: {kibibytes}\n",
        sh.read_file("deploy/debian/control")?,
        architecture.name()
    );
    let _in_control = sh.push_dir(root.join("DEBIAN"));
    sh.write_file("control", control)?;
    sh.write_file("conffiles", "/etc/default/viptrace\n")?;
    cmd!(sh, "chmod +x postinst prerm postrm").quiet().run()?;
    make_readable(sh, root)?;
    let build = cmd!(sh, "dpkg-deb --root-owner-group -Zgzip -z6 --build {root} {deb}");
    Ok(build.quiet().ignore_stdout().run()?)
}
