//! The coordinator's own certificate, issued by its authority and renewed long before it ends.

use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use time::OffsetDateTime;

use crate::cluster::authority::{Authority, BACKDATE, provider};
use crate::session::time::Time;

const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct Identity {
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
    issued: Time,
}

impl Identity {
    pub fn issue(authority: &Authority, name: &str, now: Time) -> anyhow::Result<Self> {
        let issuer = Issuer::from_ca_cert_pem(&authority.certificate, KeyPair::from_pem(&authority.key)?)?;
        let (mut params, key) = (CertificateParams::new([name.to_owned()])?, KeyPair::generate()?);
        let start = OffsetDateTime::UNIX_EPOCH + Duration::from_millis(now.0);
        (params.not_before, params.not_after) = (start - BACKDATE, start + LIFETIME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&key, &issuer)?.der().clone();
        Ok(Self { certificate, key: PrivateKeyDer::Pkcs8(key.serialize_der().into()), issued: now })
    }

    pub fn is_due(&self, now: Time) -> bool {
        now >= self.issued + RENEW_AFTER
    }

    /// With `client_roots` (PEM), only callers with a certificate from one of them get in.
    pub fn config(&self, client_roots: Option<&str>) -> anyhow::Result<Arc<ServerConfig>> {
        let verifier = match client_roots {
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        let mut config = builder.with_single_cert(vec![self.certificate.clone()], self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config.into())
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;
    use rustls::{AlertDescription, ClientConfig};
    use tokio::io::AsyncReadExt;
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;
    use crate::store::keeper::now;

    /// Shakes hands in memory, as a caller with a certificate from `signer`, and returns the alert that it gets.
    async fn alert_for(signer: Option<&Authority>, mesh: &Authority) -> Option<AlertDescription> {
        let (ours, mut roots) = (Authority::generate().unwrap(), RootCertStore::empty());
        roots.add(CertificateDer::from_pem_slice(ours.certificate.as_bytes()).unwrap()).unwrap();
        let client = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let client = client.with_root_certificates(roots);
        let client = match signer {
            Some(Authority { certificate, key }) => {
                let issuer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key).unwrap()).unwrap();
                let key = KeyPair::generate().unwrap();
                let chain = vec![CertificateParams::default().signed_by(&key, &issuer).unwrap().der().clone()];
                client.with_client_auth_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into())).unwrap()
            }
            None => client.with_no_client_auth(),
        };
        let server = Identity::issue(&ours, "dk.test", now()).unwrap().config(Some(&mesh.certificate)).unwrap();
        let (near, far) = tokio::io::duplex(1 << 16);
        let (caller, accepted) = tokio::join!(
            TlsConnector::from(Arc::new(client)).connect("dk.test".try_into().unwrap(), near),
            TlsAcceptor::from(server).accept(far)
        );
        accepted.err()?;
        match caller.unwrap().read_u8().await.unwrap_err().downcast().unwrap() {
            rustls::Error::AlertReceived(alert) => Some(alert),
            other => panic!("{other}"),
        }
    }

    #[tokio::test]
    async fn with_the_meshs_roots_only_its_certificates_get_in() {
        let (mesh, other) = (Authority::generate().unwrap(), Authority::generate().unwrap());
        assert_eq!(alert_for(Some(&mesh), &mesh).await, None);
        assert_eq!(alert_for(None, &mesh).await, Some(AlertDescription::CertificateRequired));
        // Both authorities have the same name, so it is the signature that fails.
        assert_eq!(alert_for(Some(&other), &mesh).await, Some(AlertDescription::DecryptError));
    }

    #[test]
    fn renewal_keeps_the_certificate_valid_under_the_same_authority() {
        let authority = Authority::generate().unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().unwrap();
        let valid = |identity: &Identity, at: Time| {
            let (name, at) = ("dk.test".try_into().unwrap(), UnixTime::since_unix_epoch(Duration::from_millis(at.0)));
            verifier.verify_server_cert(&identity.certificate, &[], &name, &[], at).is_ok()
        };
        let (first, later) = (Identity::issue(&authority, "dk.test", now()).unwrap(), now() + LIFETIME * 100);
        assert!(!first.is_due(now()) && first.is_due(now() + RENEW_AFTER) && valid(&first, now() + RENEW_AFTER * 2));
        assert!(!valid(&first, later) && valid(&Identity::issue(&authority, "dk.test", later).unwrap(), later));
    }
}
