//! The format of `api.json`, in which `--state-dir` keeps what the API last said.

use tracer_core::model::cluster::ClusterState;

use super::stored::{self, Stored};

pub fn to_json(state: &ClusterState) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&stored::ClusterState::store(state))
}

pub fn from_json(text: &str) -> serde_json::Result<ClusterState> {
    serde_json::from_str::<stored::ClusterState>(text).map(Stored::load)
}
