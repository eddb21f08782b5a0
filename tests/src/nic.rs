//! A guest's two emulated NICs, which are joined to each other like the ends of a cable.

use std::{fs, path::PathBuf};

use crate::{machine::is_guest, wait_for};

const ETHERNET_CLASS: &str = "0x020000";

/// The interface names of the two NICs.
pub(crate) struct Cable {
    pub near: String,
    pub far: String,
}

fn devices() -> Vec<PathBuf> {
    // The machine's own NICs are never touched.
    let all = is_guest().then(|| fs::read_dir("/sys/bus/pci/devices").expect("/sys is mounted"));
    let is_nic = |device: &PathBuf| {
        fs::read_to_string(device.join("class")).is_ok_and(|class| class.trim() == ETHERNET_CLASS)
    };
    all.into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_nic).collect()
}

/// Whether n1's uplink is an emulated NIC, and not a veth.
pub fn is_uplink() -> bool {
    !devices().is_empty()
}

/// Resets the NICs, wherever an earlier lab has left them.
pub(crate) fn take() -> Option<Cable> {
    let devices: [PathBuf; 2] = devices().try_into().ok()?;
    let [near, far] = devices.map(|device| {
        let address = device.file_name().expect("a PCI address").as_encoded_bytes();
        let driver = device.join("driver").canonicalize().expect("its driver is loaded");
        for step in ["unbind", "bind"] {
            fs::write(driver.join(step), address).expect("the driver takes it");
        }
        let name = || {
            let mut entries = walkdir::WalkDir::new(&device).max_depth(3).into_iter().flatten();
            let link =
                entries.find(|entry| entry.path().parent().is_some_and(|it| it.ends_with("net")));
            link.map(|link| link.file_name().to_string_lossy().into_owned())
        };
        wait_for("the NIC", || name().is_some());
        name().expect("an interface")
    });
    Some(Cable { near, far })
}
