//! Network namespaces and processes that end with the lab.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    net::if_::InterfaceFlags,
    sched::{CloneFlags, setns, unshare},
    sys::{
        prctl::set_pdeathsig,
        signal::{Signal, kill},
    },
    unistd::Pid,
};

use crate::machine::has_ipv6;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Waits for a condition, never for a fixed time: machines differ in speed.
pub fn holds_soon(mut condition: impl FnMut() -> bool) -> bool {
    let (deadline, mut pause) =
        (Instant::now() + crate::machine::patience(), Duration::from_millis(10));
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
    true
}

#[track_caller]
pub fn wait_for(what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_soon(condition), "timed out waiting for {what}");
}

/// Killed when dropped, and when the thread that started it ends.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).expect("it has not been waited for");
    }

    /// Waits until it ends by itself, and gives its exit status.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_for("the process to end", || self.0.try_wait().is_ok_and(|end| end.is_some()));
        self.0.wait().expect("a status").code()
    }

    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: one system call between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Self(command.spawn().unwrap_or_else(|error| {
            panic!("cannot start {command:?}: {error} (the lab needs root)")
        }))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Namespace {
    holder: Process,
}

impl Namespace {
    #[expect(clippy::new_without_default, reason = "it starts a process")]
    pub fn new() -> Self {
        let mut holder = Command::new("cat");
        // SAFETY: one system call between fork and exec.
        unsafe { holder.stdin(Stdio::piped()).pre_exec(|| Ok(unshare(CloneFlags::CLONE_NEWNET)?)) };
        let namespace = Self { holder: Process::spawn(&mut holder) };
        namespace.set("ipv6/conf/all/accept_dad=0 ipv6/conf/default/accept_dad=0");
        namespace.ip("link set lo up");
        namespace
    }

    /// Sets each `path=value` under `/proc/sys/net`. In a guest, a process for that is costly.
    pub fn set(&self, settings: &str) {
        self.enter(|| {
            let settings = settings.split_whitespace().filter_map(|s| s.split_once('='));
            for (path, value) in
                settings.filter(|(path, _)| has_ipv6() || !path.starts_with("ipv6"))
            {
                fs::write(format!("/proc/sys/net/{path}"), value)
                    .unwrap_or_else(|error| panic!("cannot set {path}: {error}"));
            }
        });
    }

    /// Runs `ip` commands, one a line. Those for IPv6 are left out on a kernel without it.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        Self::run_ip(&mut self.command("ip"), commands);
    }

    #[track_caller]
    pub(crate) fn run_ip(ip: &mut Command, commands: &str) {
        let (reader, mut writer) = std::io::pipe().expect("a pipe");
        for line in commands.lines().filter(|line| has_ipv6() || !line.contains("::")) {
            writeln!(writer, "{line}").expect("room in the pipe");
        }
        drop(writer);
        let output = ip.args(["-batch", "-"]).stdin(reader).output().expect("ip runs");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{commands}` failed: {errors}");
    }

    /// The kernel notes a new carrier up to a second later, and passes nothing until then.
    pub fn wait_for_link(&self, name: &str) {
        let is_running = |link: InterfaceAddress| {
            link.interface_name == name && link.flags.contains(InterfaceFlags::IFF_RUNNING)
        };
        self.enter(|| wait_for(name, || getifaddrs().is_ok_and(|mut all| all.any(is_running))));
    }

    /// How `ip link ... netns` names it.
    pub fn pid(&self) -> u32 {
        self.holder.0.id()
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid()).into()
    }

    /// With an empty environment, so that nothing finds a server that the lab did not start.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let namespace = File::open(self.path()).expect("the namespace's holder runs");
        let mut command = Command::new(program);
        command.env_clear().env("PATH", PATH).stdin(Stdio::null());
        // SAFETY: one system call between fork and exec.
        unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs a script, and gives what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().expect("sh runs");
        assert!(
            output.status.success(),
            "`{script}` failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into()
    }

    /// Runs a script once for each family. `$ip`, `$iptables` and `$v` are set for it, and
    /// `$(pick A B)` is A for IPv4 and B for IPv6.
    #[track_caller]
    pub fn sh_both(&self, script: &str) {
        self.sh(&format!("v=4 ip='ip -4' iptables=iptables; pick() {{ echo \"$1\"; }}\n{script}"));
        self.sh(&format!("v=6 ip='ip -6' iptables=ip6tables; pick() {{ echo \"$2\"; }}\n{script}"));
    }

    pub fn spawn(&self, command_line: &str) -> Process {
        Process::spawn(
            self.command("sh")
                .args(["-c", &format!("exec {command_line}")])
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        )
    }

    /// Runs `work` on a thread in this namespace. Sockets opened there stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(self.path()).expect("the namespace's holder runs");
        let entered = || {
            setns(namespace, CloneFlags::CLONE_NEWNET)
                .map(|()| work())
                .expect("the lab runs as root")
        };
        std::thread::scope(|scope| scope.spawn(entered).join().expect("the work succeeds"))
    }
}
