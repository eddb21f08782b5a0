//! A QEMU guest with one of Debian's kernels and the machine's own files. No network leads out of it.

mod files;
mod kernel;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
pub use kernel::Kernel;
use xshell::{Shell, cmd};

use crate::{architecture::Architecture, setup};

pub const PACKAGES: &[&str] = &["qemu-system-x86", "busybox-static", "kmod", "cpio", "xz-utils"];
/// A machine with no device at all, and so no network.
const BARE: &str = "-m 3072 -nodefaults -nic none -display none -no-reboot";
const KVM: &str = "-accel kvm -cpu host";
/// An emulator translates a program anew for each address that it is loaded at. The lab looks for
/// the last word before it changes anything kernel-wide.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 console=ttyAMA0 quiet panic=-1 mitigations=off \
    norandmaps nokaslr init_on_alloc=0 audit=0 apparmor=0 tsc=reliable viptrace.lab";

/// A model of emulated NIC.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Nic {
    Vmxnet3,
    VirtioNet,
}

/// What a guest is made of, and how it boots.
#[derive(Clone, Copy)]
pub struct Machine {
    pub kernel: Kernel,
    /// It has two of these, joined only to each other. The lab makes them n1's uplink.
    pub nic: Option<Nic>,
    pub processors: u8,
    /// More arguments for the kernel.
    pub arguments: &'static str,
}

impl Machine {
    pub const fn of(kernel: Kernel) -> Self {
        Self { kernel, nic: None, processors: 1, arguments: "" }
    }

    pub const fn with_nic(kernel: Kernel, nic: Nic) -> Self {
        Self { nic: Some(nic), ..Self::of(kernel) }
    }

    /// QEMU's arguments for the NICs.
    fn network(self) -> Vec<String> {
        let model = match self.nic {
            None => return Vec::new(),
            Some(Nic::Vmxnet3) => "vmxnet3",
            Some(Nic::VirtioNet) => "virtio-net-pci",
        };
        let end = |number: u8| {
            [
                "-netdev".into(),
                format!("hubport,id=end{number},hubid=0"),
                "-device".into(),
                format!("{model},netdev=end{number},romfile="),
            ]
        };
        [0, 1].into_iter().flat_map(end).collect()
    }
}

pub struct Guest {
    pub machine: Machine,
    folder: PathBuf,
}

impl Guest {
    pub fn prepare(sh: &Shell, machine: Machine) -> Result<Self> {
        setup::packages(sh, PACKAGES)?;
        if machine.kernel.architecture() == Architecture::Arm64 {
            setup::packages(sh, &["qemu-system-arm"])?;
        }
        Ok(Self { machine, folder: files::prepare(sh, machine.kernel)? })
    }

    /// QEMU's arguments for the processors.
    fn processors(&self, sh: &Shell) -> String {
        let count = self.machine.processors;
        // KVM is used only on request, since some sandboxes have a /dev/kvm that cannot run a kernel.
        let has_kvm = sh.var_os("LAB_KVM").is_some();
        let model = match self.machine.kernel.architecture() {
            Architecture::Amd64 if has_kvm => return format!("{KVM} -smp {count}"),
            Architecture::Amd64 => "-cpu qemu64",
            Architecture::Arm64 => "-machine virt -cpu neoverse-n1",
        };
        match count {
            // Its clock counts its instructions, so that its timeouts mean what they do on a real
            // machine, however slow or busy this one is.
            1 => format!("{model} -accel tcg -icount shift=0"),
            // That would make several processors take turns, and hide their races.
            _ => format!("{model} -accel tcg,thread=multi -smp {count}"),
        }
    }

    /// Runs `job/run`, which finds that folder at `/job`. What it prints goes to `job/log`, and
    /// to standard output too unless `quiet`.
    pub fn run(&self, sh: &Shell, job: &Path, limit: Duration, quiet: bool) -> Result<()> {
        let Machine { kernel, arguments, .. } = self.machine;
        let (version, architecture) = (kernel.version(), kernel.architecture().gnu_name());
        let arguments = format!("{KERNEL_ARGUMENTS} {arguments}");
        let share = |tag: &str, path: &Path, options: &str| {
            let path = path.display();
            format!("local,path={path},mount_tag={tag},security_model=none{options}")
        };
        let read_only = ",readonly=on,multidevs=remap";
        let shares = [
            share("machine", Path::new("/"), read_only),
            share("tools", &self.folder.join("tools"), read_only),
            share("job", job, ""),
        ];
        let console = format!("file:{}", job.join("console").display());
        let shown = if quiet { "/dev/null" } else { "/dev/stdout" };
        let output =
            format!("file,path={shown},append=on,id=output,logfile={}", job.join("log").display());
        let (limit, folder) = (limit.as_secs().to_string(), &self.folder);
        // Tests on the machine go by the real clock, so they come first.
        cmd!(sh, "nice timeout --foreground {limit} qemu-system-{architecture}")
            .args(self.processors(sh).split(' '))
            .args(BARE.split(' '))
            .args(["-serial", &console, "-chardev", &output, "-device", "virtio-serial-pci"])
            .args(["-device", "virtserialport,chardev=output", "-append", &arguments])
            .args(self.machine.network())
            .args(shares.iter().flat_map(|share| ["-virtfs", share]))
            .args([
                "-kernel".into(),
                folder.join("vmlinuz"),
                "-initrd".into(),
                folder.join("initrd"),
            ])
            .quiet()
            .run()
            .with_context(|| format!("the {version} guest failed, or ran for {limit} s"))?;
        let status = sh.read_file(job.join("status"));
        let status =
            status.with_context(|| format!("the guest died: see {}/console", job.display()))?;
        ensure!(status.trim() == "0", "scenarios failed on Linux {version}");
        Ok(())
    }
}
