//! The tarball, unpacked as the manual says.

use std::process::Command;

use lab::{
    kubernetes::succeed,
    packages::{self, broken_lab, finds_the_fault, with_package},
};

#[test]
fn the_checksums_cover_every_package() {
    let mut check = Command::new("sha256sum");
    let said = succeed(check.args(["-c", "SHA256SUMS"]).current_dir(packages::folder()));
    let files = packages::folder().read_dir().unwrap().flatten();
    let packages = files.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"viptrace"));
    let packages = packages.count();
    assert!(packages >= 3 && said.matches(": OK").count() == packages, "{said}");
}

#[test]
fn it_has_the_programs_their_manual_and_completions() {
    let lab = broken_lab();
    let sh = |script: &str| with_package(&lab, ".tar.gz", script);
    sh("mkdir local; tar -xzf \"$package\" -C local --strip-components=1");
    finds_the_fault(&lab, &lab.file("local/bin/viptrace"));
    assert!(sh("local/bin/kubectl-viptrace --help").contains("kubectl viptrace check node/"));

    assert!(sh("zcat local/share/man/man1/viptrace-check.1.gz").contains(r"\-\-wait"));
    assert!(sh("zcat local/share/man/man1/kubectl-viptrace-trace.1.gz").contains(r"\-\-backends"));
    let offered = sh(r#"bash -c '. local/share/bash-completion/completions/viptrace
        COMP_WORDS=(viptrace re) COMP_CWORD=1; _viptrace viptrace re viptrace; echo "${COMPREPLY[@]}"'"#);
    assert_eq!(offered, "report\n");
    sh("cd local/share; grep -q doctor zsh/site-functions/_viptrace
        grep -q doctor fish/vendor_completions.d/viptrace.fish");
}

#[test]
fn it_has_the_licences_of_the_libraries_that_it_holds_and_of_no_others() {
    let script = "tar -xzOf \"$package\" --wildcards '*/THIRD-PARTY-NOTICES'";
    let notices = with_package(&lab::Lab::new(), ".tar.gz", script);
    for held in ["\ntokio v", "\naya-ebpf v", "Copyright (c) Tokio Contributors", "GNU C Library"] {
        assert!(notices.contains(held), "{held}");
    }
    assert!(!notices.contains("proptest") && !notices.contains("tracer-core"));
}
