//! What the user asked of a run.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tracer_core::model::{cause, filter, mode, observation};

use super::{
    Stored,
    cluster::{Name, Owner, Selector},
    net::{NetnsId, Protocol, Time},
};

/// A cause, stored as its code.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cause(cause::Cause);

impl TryFrom<String> for Cause {
    type Error = <cause::Cause as std::str::FromStr>::Err;

    fn try_from(code: String) -> Result<Self, Self::Error> {
        code.parse().map(Self)
    }
}

impl From<Cause> for String {
    fn from(cause: Cause) -> Self {
        cause.0.to_string()
    }
}

impl Stored<cause::Cause> for Cause {
    fn store(cause: &cause::Cause) -> Self {
        Self(*cause)
    }

    fn load(self) -> cause::Cause {
        self.0
    }
}

pub type Nanoseconds = u64;

impl Stored<Duration> for Nanoseconds {
    fn store(duration: &Duration) -> Self {
        duration.as_nanos() as u64
    }

    fn load(self) -> Duration {
        Duration::from_nanos(self)
    }
}

stored! { observation:
    struct Run {
        node: String,
        netns: NetnsId,
        started: Time,
        wall_clock: u64,
        filter: Filter,
        ignore: Vec<Ignore>,
        count: Option<u64>,
    }
}

stored! { mode:
    enum Mode {
        Trace,
        Monitor { window: Nanoseconds },
    }
}

stored! { filter:
    struct Filter {
        from: Option<Source>,
        selector: Option<Selector>,
        to: Option<Destination>,
        proto: Option<Protocol>,
    }

    enum Source {
        Pod(name: Name),
        Namespace(name: String),
        Address(address: IpAddr),
        Host,
        External,
        Netns(netns: NetnsId),
        Workload(owner: Owner),
    }

    enum Destination {
        Service(name: Name, port: Option<String>),
        Network(net: IpNet, port: Option<u16>),
        Networks(nets: Vec<IpNet>, port: Option<u16>),
    }

    struct Ignore {
        cause: Cause,
        to: Option<Destination>,
    }
}
