//! Finds the pod that a hook's token is bound to.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kube::Client;
use parking_lot::Mutex;
use serde_json::Value;

use super::throttle::{self, Throttle, Throttles};
use crate::cluster::index::SharedIndex;
use crate::cluster::login::{self, User};
use crate::drain::model::Name;
use crate::session::id::PodUid;

/// A reviewed token is remembered until it has been unused for this long, so that holds continue while the API server
/// is down.
const FORGET_TOKEN: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub name: Name,
    pub uid: PodUid,
}

/// Reviews wait in three queues, by how hard their caller is to imitate, so that bad tokens cannot keep good ones out.
pub struct HookTokens {
    client: Client,
    index: SharedIndex,
    known: Mutex<HashMap<blake3::Hash, (Caller, Instant)>>,
    /// For a token that came from the address of the pod that it names. Only that pod can use up its budget.
    from_own_pod: Throttle,
    /// For a token that names a pod but came from another address, as behind NAT. Imitating that takes the pod's UID.
    from_elsewhere: Throttle,
    /// The token names no pod that the watch has seen.
    unknown: Throttle,
}

impl HookTokens {
    pub fn new(client: Client, index: SharedIndex, throttles: &Throttles) -> Self {
        Self {
            client,
            index,
            known: Mutex::default(),
            from_own_pod: throttles.separate("hook_from_own_pod"),
            from_elsewhere: throttles.shared("hook_from_elsewhere"),
            unknown: throttles.shared("hook_of_unknown_pod"),
        }
    }

    /// `None` unless the token is valid, meant for us, and bound to a pod.
    pub async fn identify(&self, token: &str, peer: IpAddr) -> Result<Option<Caller>, throttle::Error> {
        let digest = blake3::hash(token.as_bytes());
        if let Some((caller, used)) =
            self.known.lock().get_mut(&digest).filter(|(_, used)| used.elapsed() < FORGET_TOKEN)
        {
            *used = Instant::now();
            return Ok(Some(caller.clone()));
        }
        let (throttle, budget) = self.queue_for(token, peer);
        let review = async { Ok(login::review(&self.client, token).await?.and_then(pod_of)) };
        let Some(caller) = throttle.run(budget, review, Option::is_some).await? else { return Ok(None) };
        let mut known = self.known.lock();
        known.retain(|_, (_, used)| used.elapsed() < FORGET_TOKEN);
        known.insert(digest, (caller.clone(), Instant::now()));
        Ok(Some(caller))
    }

    /// Picks the throttle for a token, and the name of the budget that its review is charged to.
    fn queue_for(&self, token: &str, peer: IpAddr) -> (&Throttle, String) {
        let claimed = claimed_pod(token);
        match claimed.and_then(|uid| self.index.read().pod_by_uid(&uid).map(|pod| (pod.name.clone(), pod.ips.clone())))
        {
            Some((name, ips)) if ips.contains(&peer) => (&self.from_own_pod, name.to_string()),
            Some((name, _)) => (&self.from_elsewhere, name.to_string()),
            None => (&self.unknown, peer.to_string()),
        }
    }
}

/// The pod that a service account's token says it is bound to. Nothing is verified, so this only picks a queue.
fn claimed_pod(token: &str) -> Option<PodUid> {
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    Some(claims["kubernetes.io"]["pod"]["uid"].as_str()?.into())
}

fn pod_of(user: User) -> Option<Caller> {
    let namespace = user.name.strip_prefix("system:serviceaccount:")?.split(':').next()?;
    let extra = |key: &str| user.extra.get(&format!("authentication.kubernetes.io/{key}"))?.first();
    Some(Caller { name: Name::new(namespace, extra("pod-name")?), uid: extra("pod-uid")?.as_str().into() })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::future::join_all;
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::cluster::index::{Index, Seen};
    use crate::cluster::pod::PodInfo;
    use crate::server::mock_reviews::MockReviews;
    use crate::store::keeper::Keeper;

    fn address(pod: u16) -> IpAddr {
        [127, 1, (pod >> 8) as u8, pod as u8].into()
    }

    fn token(pod: u16, signature: &str) -> String {
        let claims = json!({ "kubernetes.io": { "pod": { "uid": format!("uid-{pod}") } } });
        format!("header.{}.{signature}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
    }

    /// With the pods `0..pods` in the index.
    fn tokens(api: &MockReviews, pods: u16) -> HookTokens {
        let (mut index, keeper) = (Index::new("cluster.local"), Keeper::in_memory(Default::default()));
        for n in 0..pods {
            let metadata = json!({ "namespace": "shop", "name": format!("chat-{n}"), "uid": format!("uid-{n}") });
            let pod: Pod =
                serde_json::from_value(json!({ "metadata": metadata, "status": { "podIP": address(n) } })).unwrap();
            let info = PodInfo::from(&pod);
            keeper.update(|fleet, now| index.apply(Seen::Pod(info.name.clone(), Some(info.into())), fleet, now));
        }
        HookTokens::new(api.client(), Arc::new(index.into()), &Throttles::default())
    }

    #[tokio::test]
    async fn a_flood_of_bad_tokens_costs_few_reviews_and_keeps_no_hook_out() {
        let api = MockReviews::default();
        let tokens = tokens(&api, 1000);
        // Pod 0 sends nonsense, and forges its own token and that of every other pod.
        let bad: Vec<_> =
            (0..1000).flat_map(|n| [format!("{n}"), token(0, &format!("{n}")), token(n, "bad")]).collect();
        let good: Vec<_> = (1..1000).map(|n| (token(n, "good"), address(n))).collect();
        let (refused, admitted) = tokio::join!(
            join_all(bad.iter().map(|token| tokens.identify(token, address(0)))),
            join_all(good.iter().map(|(token, peer)| tokens.identify(token, *peer))),
        );
        assert!(refused.iter().all(|outcome| matches!(outcome, Ok(None) | Err(throttle::Error::Throttled))));
        assert!(admitted.iter().all(|outcome| matches!(outcome, Ok(Some(_)))));
        // The three bursts come to 160. The rest depends on how long the flood took.
        assert!((160..500).contains(&(api.calls() - good.len())), "{}", api.calls());
        assert!(api.most_at_once() <= 3 * 16, "{}", api.most_at_once());
    }

    #[tokio::test]
    async fn a_hook_gets_in_from_the_address_of_a_flood_and_is_reviewed_once() {
        let (api, gateway) = (MockReviews::default(), address(999));
        let tokens = tokens(&api, 2);
        while tokens.identify("nonsense", gateway).await.is_ok() {
            assert!(api.calls() < 1000);
        }
        let before = api.calls();
        for _ in 0..3 {
            let caller = tokens.identify(&token(1, "good"), gateway).await.unwrap().unwrap();
            assert_eq!(caller, Caller { name: "shop/chat".into(), uid: "uid".into() });
        }
        assert_eq!(api.calls(), before + 1);
        // The watch may be behind, or the pod gone.
        assert!(tokens.identify(&token(7, "good"), address(7)).await.unwrap().is_some());
    }
}
