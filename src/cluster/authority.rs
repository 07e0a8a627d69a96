//! drainkeeper's own certificate authority: kept in a Secret, and published to the webhook's configuration.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};
use time::OffsetDateTime;

use super::{US, is_status};

/// The authority's lifetime. It is long because a running pod trusts the authority for its whole life. Only the
/// server's certificate is short-lived and renewed.
const LIFETIME: Duration = Duration::from_secs(30 * 365 * 24 * 3600);
/// Allows for clocks that are behind ours.
pub const BACKDATE: Duration = Duration::from_secs(3600);

/// The cryptography behind every TLS connection of ours.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
pub fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The authority's certificate and private key, both in PEM.
#[derive(Clone)]
pub struct Authority {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        let (mut params, key, now) = (CertificateParams::default(), KeyPair::generate()?, OffsetDateTime::now_utc());
        params.distinguished_name.push(DnType::CommonName, "drainkeeper authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        (params.not_before, params.not_after) = (now - BACKDATE, now + LIFETIME);
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Returns the authority that the Secret holds, after storing `self` there if it is empty. If two replicas race,
    /// both get the winner's.
    pub async fn settle(self, client: &Client, namespace: &str) -> anyhow::Result<Self> {
        self.settle_for(US, client, namespace).await
    }

    /// As `settle`, for the authority of one of the chart's Deployments.
    pub(crate) async fn settle_for(self, deployment: &str, client: &Client, namespace: &str) -> anyhow::Result<Self> {
        let name: String = format!("{deployment}-authority");
        let secrets: Api<Secret> = Api::namespaced(client.clone(), namespace);
        loop {
            let mut secret = secrets
                .get(&name)
                .await
                .with_context(|| format!("Secret {namespace}/{name}, which the chart makes"))?;
            let field = |name: &str| String::from_utf8(secret.data.as_ref()?.get(name)?.0.clone()).ok();
            let found = field("ca.crt").zip(field("ca.key")).map(|(certificate, key)| Self { certificate, key });
            let authority = found.unwrap_or_else(|| self.clone());
            let password = authority.store_password();
            if field("store-password").as_ref() == Some(&password) {
                return Ok(authority);
            }
            let fields =
                [("ca.crt", &authority.certificate), ("ca.key", &authority.key), ("store-password", &password)];
            secret.string_data = Some(fields.map(|(name, value)| (name.into(), value.clone())).into());
            match secrets.replace(&name, &PostParams::default(), &secret).await {
                Err(error) if is_status(&error, 409) => {}
                result => return result.map(|_| authority).with_context(|| format!("Secret {namespace}/{name}")),
            }
        }
    }

    /// The password of the chart's Valkey, derived from the key. A chart that generated it would render differently
    /// each time.
    pub fn store_password(&self) -> String {
        blake3::Hash::from(blake3::derive_key("drainkeeper store password", self.key.as_bytes())).to_string()
    }

    /// Makes the API server trust our webhook.
    pub async fn publish(&self, client: &Client) -> anyhow::Result<()> {
        self.publish_to(US, client).await
    }

    /// As `publish`, for the webhook configuration of this name.
    pub(crate) async fn publish_to(&self, name: &str, client: &Client) -> anyhow::Result<()> {
        let configurations: Api<MutatingWebhookConfiguration> = Api::all(client.clone());
        let current = configurations.get(name).await.with_context(|| format!("MutatingWebhookConfiguration {name}"))?;
        let mut wanted = current.clone();
        for webhook in wanted.webhooks.iter_mut().flatten() {
            webhook.client_config.ca_bundle = Some(ByteString(self.certificate.clone().into_bytes()));
        }
        if wanted != current {
            let params = PostParams { field_manager: Some(US.into()), ..Default::default() };
            match configurations.replace(name, &params, &wanted).await {
                // Another replica has probably written the same bundle. If not, the next check writes it again.
                Err(error) if is_status(&error, 409) => {}
                result => drop(result.with_context(|| format!("MutatingWebhookConfiguration {name}"))?),
            }
        }
        Ok(())
    }
}
