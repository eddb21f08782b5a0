//! The static programs in the image archives.

use lab::{
    Lab,
    packages::{unpack_image, with_package},
};
use serde_json::Value;

#[test]
fn its_program_is_small_and_needs_no_other_file() {
    let lab = Lab::new();
    unpack_image(&lab);
    assert!(lab.file("root/usr/bin/viptrace").metadata().unwrap().len() < 20_000_000);
    let recording = concat!(env!("CARGO_MANIFEST_DIR"), "/../tracer/tests/fixtures/version-1.vtr");
    let script = format!("chroot root viptrace report - <'{recording}' || echo exit $?");
    let report = with_package(&lab, ".oci.tar", &script);
    assert!(report.contains("n1: BROKEN") && report.ends_with("exit 1\n"), "{report}");

    // It finds a host by name with no module of glibc's.
    let script = "mkdir root/etc; echo 127.0.0.1 api >root/etc/hosts
        echo 'hosts: resolve' >root/etc/nsswitch.conf
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=lab -keyout key -out root/ca.crt
        SSL_CERT_FILE=/ca.crt chroot root viptrace status --api-server http://api:1 2>&1 || true";
    let said = with_package(&lab, ".oci.tar", script);
    assert!(said.contains("Connection refused"), "{said}");
}

#[test]
fn one_archive_has_a_program_for_each_architecture() {
    let lab = Lab::new();
    let ending = concat!(env!("CARGO_PKG_VERSION"), ".oci.tar");
    let sh = |script: &str| with_package(&lab, ending, script);
    let read = |path: &str| serde_json::from_str::<Value>(&sh(&format!("cat {path}"))).unwrap();
    let blob = |it: &Value| format!("blobs/{}", it["digest"].as_str().unwrap().replace(':', "/"));
    sh("tar -xf \"$package\"");
    let index = read(&blob(&read("index.json")["manifests"][0]));
    let describe = |image: &Value| {
        let layer = blob(&read(&blob(image))["layers"][0]);
        let header = sh(&format!("tar -xzf {layer}; readelf -h usr/bin/viptrace | grep Machine"));
        let machine = header.split_whitespace().last().unwrap();
        format!("{} {machine}", image["platform"]["architecture"].as_str().unwrap())
    };
    let mut images: Vec<_> = index["manifests"].as_array().unwrap().iter().map(describe).collect();
    images.sort();
    assert_eq!(images, ["amd64 X86-64", "arm64 AArch64"]);
}
