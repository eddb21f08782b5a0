//! Single requests to the API server, and the answers that are not the server's failure.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, bail};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode, body::Bytes, header::RETRY_AFTER};
use kube::{Client, client::Body};
use serde_json::Value;

use super::access::ANSWER;
use crate::background::jittered;

const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MOST_ERROR_BYTES: usize = 1 << 16;

/// An answer that says that the server works, and will not do this now.
#[derive(Debug)]
pub enum Refusal {
    /// It has too many requests. This is how long to wait before the next try.
    Busy(Duration),
    /// The credentials do not allow it, or the cluster has no such kind.
    Denied(String),
    /// It no longer has the events since that resource version.
    Expired,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy(_) => "the API server has too many requests",
            Self::Denied(message) => message,
            Self::Expired => "the resource version has expired",
        })
    }
}

impl std::error::Error for Refusal {}

/// Gives the body of a successful answer, which has not been read yet.
pub async fn send(client: &Client, request: Request<Vec<u8>>) -> Result<Body> {
    // A server that is short of seats holds a request in a queue for up to 15 s.
    let answer = tokio::time::timeout(3 * ANSWER, client.send(request.map(Body::from)));
    let (head, body) = answer.await.context("no answer")??.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let body = tokio::time::timeout(ANSWER, Limited::new(body, MOST_ERROR_BYTES).collect()).await;
    let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
    let status: Value = serde_json::from_slice(&body).unwrap_or_default();
    let seconds = head.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
    fail(head.status, &status, seconds)
}

/// Gives the error that a code stands for. `status` is the Status object that came with it, if any.
pub fn fail<T>(code: StatusCode, status: &Value, retry_after: Option<u64>) -> Result<T> {
    let message = status["message"].as_str().map_or_else(|| code.to_string(), Into::into);
    match code {
        StatusCode::TOO_MANY_REQUESTS => {
            let seconds = retry_after.or(status["details"]["retryAfterSeconds"].as_u64());
            let asked = Duration::from_secs(seconds.unwrap_or(0).max(1));
            bail!(Refusal::Busy(jittered(asked.min(LONGEST_WAIT))))
        }
        StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => bail!(Refusal::Denied(message)),
        StatusCode::GONE => bail!(Refusal::Expired),
        _ => bail!(message),
    }
}

/// Gives the whole of a short answer. Its connection can then be used again.
pub async fn fetch(client: &Client, request: Request<Vec<u8>>) -> Result<Bytes> {
    let body = send(client, request).await?;
    Ok(tokio::time::timeout(ANSWER, body.collect()).await.context("no answer")??.to_bytes())
}

/// How long a busy server wants to be left alone, if that is what this error says.
pub fn wait_asked_by(error: &anyhow::Error) -> Option<Duration> {
    match error.downcast_ref() {
        Some(Refusal::Busy(wait)) => Some(*wait),
        _ => None,
    }
}
