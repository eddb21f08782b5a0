//! The Debian kernels that a guest can boot.

use crate::architecture::Architecture;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// Only the README's example runs on this one.
    #[value(skip)]
    Linux6_1OnArm64,
}

/// A scenario that cannot run somewhere, and why.
pub type Skipped = (&'static str, &'static str);

impl Kernel {
    pub fn version(self) -> &'static str {
        match self {
            Self::Linux5_10 => "5.10",
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
            Self::Linux6_1OnArm64 => "6.1-arm64",
        }
    }

    pub fn architecture(self) -> Architecture {
        if self == Self::Linux6_1OnArm64 { Architecture::Arm64 } else { Architecture::Amd64 }
    }

    /// The package that depends on its newest build.
    pub fn package(self) -> &'static str {
        match self {
            Self::Linux5_10 | Self::Linux6_1 => "linux-image-amd64",
            Self::Linux6_12 => "linux-image-6.12-amd64",
            Self::Linux6_1OnArm64 => "linux-image-arm64",
        }
    }

    /// The Debian release that has it, unless the machine's own package lists do.
    pub fn foreign_release(self) -> Option<&'static str> {
        match self {
            Self::Linux5_10 => Some("bullseye"),
            Self::Linux6_1OnArm64 => Some("bookworm"),
            Self::Linux6_1 | Self::Linux6_12 => None,
        }
    }

    /// The scenarios that cannot run on it.
    pub fn lacks(self) -> &'static [Skipped] {
        const NETKIT: Skipped = ("tunnels::netkit_pods", "netkit came with Linux 6.7");
        match self {
            Self::Linux5_10 => &[
                NETKIT,
                ("hooks::xdp_sees_arrivals_before_tc", "--xdp needs Linux 5.18"),
                (
                    "firewall::the_first_chain_of_a_table_with_flags",
                    "a table's owner came with Linux 5.12",
                ),
                (
                    "replies::a_filter_lets_only_the_first_fragment_of_an_answer_through",
                    "netfilter's egress hook came with Linux 5.16",
                ),
            ],
            Self::Linux6_1 | Self::Linux6_1OnArm64 => &[NETKIT],
            Self::Linux6_12 => &[],
        }
    }
}
