//! A live run: its sources, the one loop that orders their observations, and the pipeline that
//! records and judges them.

mod auditing;
mod daemon;
mod follower;
mod node;
mod node_thread;
mod pipeline;
mod probing;
mod session;
mod signals;
mod sources;

pub use auditing::{Auditing, CALLER_RENEWS_STATE};
pub use daemon::Daemon;
pub use node::{Node, NodeConfig};
pub use probing::{Probing, Rounds};
pub use session::{Session, Until};
