//! Who may view or control the drains of each namespace. Kubernetes RBAC decides.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use parking_lot::Mutex;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::http::peer_address;
use super::throttle::{self, Throttle, Throttles};
use crate::cluster::US;
use crate::cluster::login::{self, User};
use crate::session::settings::excerpt;
use crate::store::keeper::{Keeper, now};

const REMEMBER_USER: Duration = Duration::from_secs(300);
const REMEMBER_RIGHT: Duration = Duration::from_secs(10);
const MAX_REMEMBERED: usize = 10_000;
const MAX_NAMESPACE_BYTES: usize = 63;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Right {
    See,
    /// Draining, releasing and ending sessions. It takes the right to delete pods, which already allows worse.
    Steer,
}

impl Right {
    fn verb(self) -> &'static str {
        if self == Self::See { "list" } else { "delete" }
    }
}

/// The namespaces that a request is about and that its caller may touch.
pub enum Scope {
    All,
    Only(BTreeSet<String>),
}

impl Scope {
    pub fn has(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(namespaces) => namespaces.contains(namespace),
        }
    }
}

#[derive(Clone)]
pub enum Access {
    /// Every caller may do everything, since without Kubernetes there is no RBAC to ask.
    Open,
    Rbac(Arc<Rbac>),
}

pub struct Rbac {
    client: Client,
    keeper: Keeper,
    users: Memo<blake3::Hash, Arc<User>>,
    rights: Memo<(Arc<User>, Right, String), bool>,
    /// Throttles token reviews by the caller's address.
    token_reviews: Throttle,
    /// Throttles access reviews by the user's name.
    access_reviews: Throttle,
}

/// Whoever sent a request.
pub struct Caller(Option<(Arc<Rbac>, Arc<User>)>);

impl Access {
    /// Call this once for each port. With separate throttles, callers of the port that any pod can reach cannot lock
    /// the commands out.
    pub fn rbac(client: Client, keeper: Keeper, throttles: &Throttles) -> Self {
        Self::Rbac(Arc::new(Rbac {
            client,
            keeper,
            users: Memo::new(REMEMBER_USER),
            rights: Memo::new(REMEMBER_RIGHT),
            token_reviews: throttles.shared("api_token"),
            access_reviews: throttles.shared("api_access"),
        }))
    }

    pub async fn caller(&self, metadata: &MetadataMap) -> Result<Caller, Status> {
        let Self::Rbac(rbac) = self else { return Ok(Caller(None)) };
        let refused = |cause: &str| {
            Status::unauthenticated(format!(
                "authorization: {cause}; leave out --server to use your kubeconfig, or send a bearer token from \
                 `kubectl create token ACCOUNT --audience {US}`"
            ))
        };
        let bearer = metadata.get("authorization").and_then(|value| bearer(value.to_str().ok()?));
        let bearer = bearer.ok_or_else(|| refused("has no bearer token"))?;
        let digest = blake3::hash(bearer.as_bytes());
        let user = match rbac.users.get(&digest) {
            Some(user) => user,
            None => {
                let (peer, review) = (peer_address(metadata.as_ref()), login::identify(&rbac.client, bearer, now()));
                let user = rbac.token_reviews.run(peer, review, Option::is_some).await.map_err(no_review)?;
                rbac.users.put(digest, user.ok_or_else(|| refused("the token is not valid"))?.into())
            }
        };
        Ok(Caller(Some((rbac.clone(), user))))
    }
}

impl Caller {
    /// Checks that the caller has `right` in `namespace`. An empty one means every namespace in which the caller has
    /// it.
    pub async fn scope(&self, right: Right, namespace: &str) -> Result<Scope, Status> {
        let named = || if namespace.is_empty() { Scope::All } else { Scope::Only([namespace.into()].into()) };
        let Some((rbac, user)) = &self.0 else { return Ok(named()) };
        // No namespace has a longer name, so only a right in all of them can cover it.
        let asked = if namespace.len() > MAX_NAMESPACE_BYTES { "" } else { namespace };
        if rbac.may(user, right, asked, !asked.is_empty()).await? {
            return Ok(named());
        }
        let mut allowed = BTreeSet::new();
        if namespace.is_empty() {
            let known: BTreeSet<String> = rbac
                .keeper
                .read(|fleet, _| fleet.services().map(|service| service.spec.name.namespace.clone()).collect());
            for namespace in known {
                allowed.extend(rbac.may(user, right, &namespace, false).await?.then_some(namespace));
            }
        }
        if allowed.is_empty() {
            let place = if namespace.is_empty() {
                "any namespace that drainkeeper looks after".into()
            } else {
                excerpt(namespace)
            };
            let (name, verb) = (excerpt(&user.name), right.verb());
            return Err(Status::permission_denied(format!(
                "{name} may not {verb} pods in {place}; that takes a Role which allows it"
            )));
        }
        Ok(Scope::Only(allowed))
    }
}

impl Rbac {
    /// `is_users_choice` is true if the user named the namespace. Only then does a denial count against the user's
    /// budget, since a user may well lack the right in most of the namespaces that `scope` tries.
    async fn may(
        &self,
        user: &Arc<User>,
        right: Right,
        namespace: &str,
        is_users_choice: bool,
    ) -> Result<bool, Status> {
        let question = (user.clone(), right, namespace.to_owned());
        if let Some(allowed) = self.rights.get(&question) {
            return Ok(allowed);
        }
        let spec = SubjectAccessReviewSpec {
            user: Some(user.name.clone()),
            uid: user.uid.clone(),
            groups: Some(user.groups.clone()),
            extra: Some(user.extra.clone()),
            resource_attributes: Some(ResourceAttributes {
                namespace: Some(namespace.into()),
                resource: Some("pods".into()),
                verb: Some(right.verb().into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let allowed = async {
            let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await?;
            Ok(review.status.is_some_and(|status| status.allowed))
        };
        let allowed = self.access_reviews.run(&user.name, allowed, |allowed| *allowed || !is_users_choice);
        Ok(self.rights.put(question, allowed.await.map_err(no_review)?))
    }
}

/// The token in an `Authorization` field.
pub fn bearer(field: &str) -> Option<&str> {
    let (scheme, token) = field.trim().split_once(' ')?;
    Some(token.trim()).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

fn no_review(error: throttle::Error) -> Status {
    match error {
        throttle::Error::Throttled => Status::resource_exhausted(error.to_string()),
        _ => Status::unavailable(format!("the API server cannot say who you are or what you may do: {error}")),
    }
}

struct Memo<K, V> {
    life: Duration,
    entries: Mutex<HashMap<K, (Instant, V)>>,
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    fn new(life: Duration) -> Self {
        Self { life, entries: Mutex::default() }
    }

    fn get(&self, key: &K) -> Option<V> {
        self.entries.lock().get(key).filter(|(at, _)| at.elapsed() < self.life).map(|(_, value)| value.clone())
    }

    fn put(&self, key: K, value: V) -> V {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_REMEMBERED {
            entries.clear();
        }
        entries.insert(key, (Instant::now(), value.clone()));
        value
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::drain::model::{Name, ServiceSpec};
    use crate::server::mock_reviews::MockReviews;

    async fn scope(access: &Access, peer: &str, token: &str, namespace: &str) -> Result<Scope, Code> {
        let mut metadata = MetadataMap::new();
        metadata.insert("authorization", format!("Bearer {token}").parse().unwrap());
        metadata.insert("x-drainkeeper-peer", peer.parse().unwrap());
        let scope = async { access.caller(&metadata).await?.scope(Right::See, namespace).await };
        scope.await.map_err(|status| status.code())
    }

    #[tokio::test]
    async fn bad_tokens_and_made_up_namespaces_cost_few_reviews_and_keep_nobody_else_out() {
        let api = MockReviews::default();
        let access = Access::rbac(api.client(), Keeper::in_memory(Default::default()), &Throttles::default());
        let mut codes = std::collections::HashSet::new();
        for n in 0..1000 {
            codes.extend(scope(&access, "127.0.0.2", &format!("bad-{n}"), "shop").await.err());
            codes.extend(scope(&access, "127.0.0.3", "nosy-good", &format!("made-up-{n}")).await.err());
        }
        assert_eq!(codes, [Code::Unauthenticated, Code::PermissionDenied, Code::ResourceExhausted].into());
        assert!((60..200).contains(&api.calls()), "{}", api.calls());
        assert!(scope(&access, "127.0.0.3", "good", "shop").await.is_ok_and(|scope| scope.has("shop")));
    }

    #[tokio::test]
    async fn a_user_with_one_namespace_among_hundreds_finds_it() {
        let (api, keeper) = (MockReviews::default(), Keeper::in_memory(Default::default()));
        for namespace in (0..500).map(|n| format!("other-{n}")).chain(["shop".into()]) {
            let spec = ServiceSpec { name: Name::new(namespace, "chat"), ..Default::default() };
            keeper.update(|fleet, _| fleet.apply_service(spec));
        }
        let access = Access::rbac(api.client(), keeper, &Throttles::default());
        let found = scope(&access, "127.0.0.1", "good", "").await.unwrap();
        assert!(found.has("shop") && !found.has("other-0"));
    }
}
