//! How a command proves who runs it, with any kubeconfig and without handing over a credential.
//!
//! The API server writes the caller's identity into every CertificateSigningRequest. The command makes one that is
//! named after the hash of a secret, and sends us the secret. Nobody signs it: we read it and delete it.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use rcgen::{CertificateParams, KeyPair};

use super::{US, plain};
use crate::session::time::Time;

const SIGNER: &str = "drainkeeper.io/login";
const TICKET_PREFIX: &str = "login.";
const FRESH: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct User {
    pub name: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// Returns a ticket, to be sent as a bearer token.
pub async fn log_in(client: Client) -> anyhow::Result<String> {
    let ticket = format!("{TICKET_PREFIX}{:032x}", rand::random::<u128>());
    let request = CertificateParams::default().serialize_request(&KeyPair::generate()?)?.pem()?;
    let login = CertificateSigningRequest {
        metadata: ObjectMeta { name: Some(name_for(&ticket)), ..Default::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(request.into_bytes()),
            signer_name: SIGNER.into(),
            usages: Some(vec!["digital signature".into()]),
            ..Default::default()
        },
        status: None,
    };
    Api::all(client).create(&PostParams::default(), &login).await.map_err(plain)?;
    Ok(ticket)
}

/// Identifies the user behind `bearer`: a ticket, which works only once, or a token, which must be for our audience.
pub async fn identify(client: &Client, bearer: &str, now: Time) -> kube::Result<Option<User>> {
    if !bearer.starts_with(TICKET_PREFIX) {
        return review(client, bearer).await;
    }
    let logins: Api<CertificateSigningRequest> = Api::all(client.clone());
    let Some(login) = logins.get_opt(&name_for(bearer)).await?.filter(|login| login.spec.signer_name == SIGNER) else {
        return Ok(None);
    };
    logins.delete(&login.name_any(), &DeleteParams::default()).await?;
    let is_fresh = login.creation_timestamp().is_some_and(|made| now < Time::from(made.0) + FRESH);
    let CertificateSigningRequestSpec { username, uid, groups, extra, .. } = login.spec;
    Ok(user(UserInfo { username, uid, groups, extra }).filter(|_| is_fresh))
}

/// Identifies the token's user, if the token was issued for our audience. A token for another audience could be
/// replayed by a service that it was sent to.
pub async fn review(client: &Client, token: &str) -> kube::Result<Option<User>> {
    // No token contains whitespace, but a JWT parser may skip it, and then one valid token would have endless
    // spellings.
    if token.contains(char::is_whitespace) {
        return Ok(None);
    }
    let spec = TokenReviewSpec { token: token.into(), audiences: Some(vec![US.into()]) };
    let review =
        Api::all(client.clone()).create(&PostParams::default(), &TokenReview { spec, ..Default::default() }).await?;
    let status = review.status.filter(|status| {
        status.authenticated == Some(true) && status.audiences.iter().flatten().any(|audience| audience == US)
    });
    Ok(status.and_then(|status| user(status.user?)))
}

fn user(info: UserInfo) -> Option<User> {
    let (groups, extra) = (info.groups.unwrap_or_default(), info.extra.unwrap_or_default());
    Some(User { name: info.username?, uid: info.uid, groups, extra })
}

fn name_for(ticket: &str) -> String {
    format!("{US}-login-{}", blake3::hash(ticket.as_bytes()).to_hex())
}
