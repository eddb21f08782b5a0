//! The processor architectures that viptrace is packaged for.

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// This machine's own.
    pub fn native() -> Result<Self> {
        match std::env::consts::ARCH {
            "x86_64" => Ok(Self::Amd64),
            "aarch64" => Ok(Self::Arm64),
            other => bail!("there are no packages for {other}"),
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Amd64 => Self::Arm64,
            Self::Arm64 => Self::Amd64,
        }
    }

    /// Its name in Debian and in OCI images.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Its name in GNU tools, in Rust and in QEMU.
    pub fn gnu_name(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.gnu_name())
    }

    /// The name of a GNU tool for it, such as `gcc`.
    pub fn tool(self, name: &str) -> String {
        match Self::native().is_ok_and(|native| native == self) {
            true => name.into(),
            false => format!("{}-linux-gnu-{name}", self.gnu_name()),
        }
    }
}
