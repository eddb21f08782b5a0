//! A flow to the same address that worked while this one failed, and how the two differ.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use super::Place;

/// One of the two flows.
#[derive(Clone, Debug)]
pub struct Caller {
    /// None for a client elsewhere.
    pub place: Option<Place>,
    pub source: IpAddr,
    /// The node's interface to its pod.
    pub link: Option<String>,
    pub mark: u32,
}

#[derive(Clone, Debug)]
pub struct Contrast {
    pub failing: Caller,
    pub working: Caller,
    pub is_same_client: bool,
    /// Where the working flow was translated to.
    pub backend: Option<SocketAddr>,
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some(Place::Node(_)) => f.write_str("the host"),
            Some(pod) => pod.fmt(f),
            None => write!(f, "the client {}", self.source),
        }
    }
}

impl Contrast {
    /// Such as "for pod shop/a, although it does for the host".
    pub fn exception(&self) -> String {
        let Self { failing, working, .. } = self;
        match self.is_same_client {
            true => format!("for some flows of {failing}, although it does for others"),
            false => format!("for {failing}, although it does for {working}"),
        }
    }

    /// What is different about the failing flow, one line for each difference.
    pub fn differences(&self) -> Vec<String> {
        let Self { failing: this, working: other, .. } = self;
        let origin = |caller: &Caller| match (&caller.link, &caller.place) {
            (Some(link), _) => format!("comes in by {link}"),
            (None, Some(_)) => "starts in the host's own stack".into(),
            (None, None) => "comes from outside".into(),
        };
        [
            (this.source != other.source).then(|| {
                format!("its source is {}, and the working flow's is {}", this.source, other.source)
            }),
            (origin(this) != origin(other))
                .then(|| format!("it {}, and the working flow {}", origin(this), origin(other))),
            (this.mark != other.mark).then(|| {
                format!("its mark is {:#x}, and the working flow's is {:#x}", this.mark, other.mark)
            }),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

impl fmt::Display for Contrast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at about the same time, {} reached this address", self.working)?;
        self.backend.map_or(Ok(()), |backend| write!(f, ", and was sent to {backend}"))
    }
}
