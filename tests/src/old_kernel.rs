//! Makes the kernel pass for an older one, with a seccomp filter.

use std::{
    fs::File,
    mem::offset_of,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::mpsc,
};

use aya_obj::generated::bpf_cmd;
use nix::{
    libc::{self, seccomp_data, sock_filter},
    poll::{PollFd, PollFlags, poll},
};

/// The fields of `uname()` on RHEL 8.
const RHEL_8: [&str; 6] =
    ["Linux", "n1", "4.18.0-553.el8_10.x86_64", "#1 SMP", std::env::consts::ARCH, ""];

/// Whether a kernel can attach a program by a link.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// RHEL 8's later releases have them, whatever their version number says.
    Backported,
    Missing,
}

/// Runs `work` on a thread that, like the processes that it starts, takes the kernel for RHEL 8's.
pub fn as_rhel_8<T: Send>(links: Links, work: impl FnOnce() -> T + Send) -> T {
    let (send_listener, listener) = mpsc::channel();
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || {
            send_listener.send(install_filter(links)).expect("the other thread waits");
            work()
        });
        let listener = listener.recv().expect("the filter is installed");
        while !worker.is_finished() {
            let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
            if poll(&mut waiting, 50_u8).is_ok() && waiting[0].all() == Some(true) {
                answer_uname(&listener);
            }
        }
        worker.join().expect("the work succeeds")
    })
}

/// Gives the descriptor at which the thread's calls of `uname()` wait for an answer.
fn install_filter(links: Links) -> OwnedFd {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
    let skip_unless = |value: u32, steps: u8| step(libc::BPF_JMP | libc::BPF_JEQ, value, steps);
    let give = |action: u32| step(libc::BPF_RET, action, 0);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_uname as u32, 1),
        give(libc::SECCOMP_RET_USER_NOTIF),
        skip_unless(libc::SYS_bpf as u32, 3),
        load(offset_of!(seccomp_data, args)),
        skip_unless(bpf_cmd::BPF_LINK_CREATE as u32, 1),
        give(match links {
            Links::Backported => libc::SECCOMP_RET_ALLOW,
            Links::Missing => libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32,
        }),
        give(libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the filter outlives the call, which returns a new descriptor.
    unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(listener >= 0, "seccomp: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

fn answer_uname(listener: &OwnedFd) {
    // SAFETY: all zeros is valid for this struct of numbers, which is the one that the request fills.
    let call = unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        if libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) != 0 {
            // A signal has interrupted the caller.
            return;
        }
        call
    };
    let answer = RHEL_8.map(|field| format!("{field:\0<65}")).concat();
    let memory = File::options().write(true).open(format!("/proc/{}/mem", call.pid));
    let written = memory.and_then(|file| file.write_all_at(answer.as_bytes(), call.data.args[0]));
    let error = written.map_or(-libc::EFAULT, |()| 0);
    let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags: 0 };
    // SAFETY: this is the struct that the request reads.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply) };
}
