//! For tests: an API server that only reviews. Tokens that end in `good` are valid, and only `shop` is allowed.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use kube::Client;
use kube::client::Body;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct MockReviews(Arc<Counts>);

#[derive(Default)]
struct Counts {
    calls: AtomicUsize,
    open: AtomicUsize,
    most_at_once: AtomicUsize,
}

impl MockReviews {
    pub fn client(&self) -> Client {
        let mock = self.clone();
        Client::new(tower::service_fn(move |request| mock.clone().answer(request)), "drainkeeper")
    }

    pub fn calls(&self) -> usize {
        self.0.calls.load(Relaxed)
    }

    pub fn most_at_once(&self) -> usize {
        self.0.most_at_once.load(Relaxed)
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        self.0.calls.fetch_add(1, Relaxed);
        self.0.most_at_once.fetch_max(self.0.open.fetch_add(1, Relaxed) + 1, Relaxed);
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        self.0.open.fetch_sub(1, Relaxed);

        let mut review: Value = serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap();
        let extra = json!({
            "authentication.kubernetes.io/pod-name": ["chat"],
            "authentication.kubernetes.io/pod-uid": ["uid"],
        });
        review["status"] = match review["spec"]["token"].as_str() {
            Some(token) => json!({
                "authenticated": token.ends_with("good"),
                "audiences": ["drainkeeper"],
                "user": { "username": format!("system:serviceaccount:shop:{token}"), "extra": extra },
            }),
            None => json!({ "allowed": review["spec"]["resourceAttributes"]["namespace"] == "shop" }),
        };
        Ok(Response::new(review.to_string().into_bytes().into()))
    }
}
