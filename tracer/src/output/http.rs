//! The monitor's read-only HTTP routes. They are served apart from the main loop, so that no client
//! can hold that up.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode, body::Body, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};
use tracer_core::model::report::{Status, Verdict};

use super::{Line, metrics::MetricsPage};
use crate::background;

const HEAD_BYTES: usize = 8 << 10;
const HEAD_TIME: Duration = Duration::from_secs(5);
const CONNECTION_TIME: Duration = Duration::from_secs(15);
/// The most connections that are open at once. Past it the oldest is closed, so that idle
/// connections cannot keep a liveness probe out.
const CONNECTIONS: usize = 64;
/// The age at which a verdict is served as `unknown`. The main loop gives one every second.
const STALE: Duration = Duration::from_secs(10);
/// The time without a verdict after which the main loop is taken to hang.
const HUNG: Duration = Duration::from_secs(120);
const TEXT: &str = "text/plain; charset=utf-8";

/// The latest verdict from the main loop, and when it came.
#[derive(Clone)]
pub struct LatestVerdict {
    /// None until the hooks are attached, and cluster state is loaded or given up on.
    pub verdict: Option<Arc<Verdict>>,
    pub posted: Instant,
}

/// Gives the address that it listens on.
pub fn serve(
    address: SocketAddr,
    latest: watch::Receiver<LatestVerdict>,
    metrics: MetricsPage,
) -> Result<SocketAddr> {
    let listener = listen(address).with_context(|| {
        format!("cannot listen on {address}; choose another address with --listen")
    })?;
    let bound = listener.local_addr()?;
    background::spawn(move || async move {
        let listener = TcpListener::from_std(listener).expect("this thread has a runtime");
        let mut open = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // There may be no descriptor left.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|connection| !connection.is_finished());
            open.drain(..open.len().saturating_sub(CONNECTIONS - 1))
                .for_each(|oldest| oldest.abort());
            let (latest, metrics) = (latest.clone(), metrics.clone());
            let service = service_fn(move |request| {
                let latest = latest.borrow().clone();
                std::future::ready(Ok::<_, Infallible>(answer(&request, &latest, &metrics)))
            });
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIME)
                .max_buf_size(HEAD_BYTES)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            open.push_back(tokio::spawn(async {
                drop(tokio::time::timeout(CONNECTION_TIME, connection).await)
            }));
            tokio::task::yield_now().await;
        }
    })?;
    Ok(bound)
}

fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    match socket.bind(&address.into()) {
        // A node that has lost its address is one that the monitor must start on.
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            tracing::warn!("{} is on no interface; it will be served once it is", address.ip());
            socket.set_freebind_v4(true)?;
            socket.bind(&address.into())?;
        }
        bound => bound?,
    }
    socket.listen(4 * CONNECTIONS as i32)?;
    Ok(socket.into())
}

fn answer(
    request: &Request<impl Body>,
    latest: &LatestVerdict,
    metrics: &MetricsPage,
) -> Response<Full<Bytes>> {
    let text = |status, words: &str| (status, TEXT, format!("{words}\n"));
    let encoded = |kind, result: Result<String>| match result {
        Ok(body) => (StatusCode::OK, kind, body),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    };
    let age = latest.posted.elapsed();
    let (status, kind, body) = match (request.uri().path(), &latest.verdict) {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD")
        }
        _ if !request.body().is_end_stream() => {
            text(StatusCode::PAYLOAD_TOO_LARGE, "a request takes no body")
        }
        ("/healthz" | "/readyz", _) if age > HUNG => {
            text(StatusCode::SERVICE_UNAVAILABLE, "the main loop hangs")
        }
        ("/healthz", _) | ("/readyz", Some(_)) => text(StatusCode::OK, "ok"),
        ("/readyz" | "/v1/verdict", None) => text(StatusCode::SERVICE_UNAVAILABLE, "starting"),
        ("/v1/verdict", Some(verdict)) => {
            let stale = (age > STALE).then(|| out_of_date(verdict, age));
            let line = serde_json::to_string(&Line::Verdict(stale.as_ref().unwrap_or(verdict)));
            encoded("application/json", line.map(|line| line + "\n").map_err(Into::into))
        }
        ("/metrics", _) => {
            if age > STALE {
                metrics.set_status(Status::Unknown);
            }
            encoded(prometheus::TEXT_FORMAT, metrics.text())
        }
        _ => text(
            StatusCode::NOT_FOUND,
            "the routes are /v1/verdict, /metrics, /healthz and /readyz",
        ),
    };
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::ALLOW, "GET, HEAD")
        .body(body.into())
        .expect("these headers are valid")
}

fn out_of_date(last: &Verdict, age: Duration) -> Verdict {
    let (seconds, Verdict { status, summary, .. }) = (age.as_secs(), last);
    let summary =
        format!("the verdict has not been renewed for {seconds} s; it was {status}: {summary}");
    Verdict { status: Status::Unknown, summary, ..last.clone() }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Empty};

    use super::{super::metrics::Metrics, *};

    #[tokio::test]
    async fn a_verdict_that_is_not_renewed_is_served_as_unknown() {
        let healthy =
            Verdict { status: Status::Healthy, ..tracer_core::Engine::default().verdict() };
        for (age, status) in [(Duration::ZERO, "healthy"), (STALE * 2, "unknown")] {
            let (verdict, posted) = (Some(Arc::new(healthy.clone())), Instant::now() - age);
            let page = Metrics::new().unwrap().page;
            page.set_status(Status::Healthy);
            for (route, said) in [
                ("/v1/verdict", format!(r#""status":"{status}""#)),
                ("/metrics", format!(r#"viptrace_status{{status="{status}"}} 1"#)),
            ] {
                let request = Request::get(route).body(Empty::<Bytes>::new()).unwrap();
                let latest = LatestVerdict { verdict: verdict.clone(), posted };
                let body = answer(&request, &latest, &page).collect().await.unwrap().to_bytes();
                assert!(String::from_utf8_lossy(&body).contains(&said), "{body:?}");
            }
        }
    }
}
