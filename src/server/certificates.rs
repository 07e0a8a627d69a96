//! Keeps our certificate fresh, the webhook trusted, and the mesh's roots current.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use kube::Client;
use rustls::ServerConfig;
use tokio::sync::watch;

use super::tls::Identity;
use crate::cluster::authority::Authority;
use crate::cluster::istio::roots_in;
use crate::store::keeper::now;

const CHECK_EVERY: Duration = Duration::from_secs(5);
const BAD_ROOTS: &str = "the mesh's roots have no certificate in PEM; correct the chart's values under istio.roots";

/// Where the roots of the proxies' certificates are. Those of both places are trusted.
pub struct RootSources {
    /// The ConfigMap is looked for there, and then in our own namespace.
    pub root_namespace: String,
    pub config_map: String,
    pub file: Option<PathBuf>,
}

pub struct Certificates {
    client: Client,
    pub authority: Authority,
    /// The name of our Deployment, its Service and its webhook configuration.
    deployment: &'static str,
    sources: Option<RootSources>,
    identity: Identity,
    roots: Option<String>,
    /// The TLS settings that ask for no client certificate. Hooks send a token instead, and the API server needs no
    /// proof.
    pub open: watch::Sender<Option<Arc<ServerConfig>>>,
    pub mesh: watch::Sender<Option<Arc<ServerConfig>>>,
    /// Whether an istiod has been seen.
    pub meshed: watch::Sender<bool>,
}

impl Certificates {
    /// Returns once the TLS settings are ready. Without `sources`, no mesh is trusted.
    pub async fn start(client: Client, deployment: &'static str, sources: Option<RootSources>) -> anyhow::Result<Self> {
        let authority = Authority::generate()?.settle_for(deployment, &client, client.default_namespace()).await?;
        let identity = Identity::issue(&authority, &server_name(deployment, &client), now())?;
        let (roots, open, mesh, meshed) = Default::default();
        let mut certificates = Self { client, authority, deployment, sources, identity, roots, open, mesh, meshed };
        certificates.refresh().await?;
        Ok(certificates)
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if let Err(error) = self.refresh().await {
                tracing::warn!("cannot check the certificates, and tries again: {error:#}");
            }
        }
    }

    async fn refresh(&mut self) -> anyhow::Result<()> {
        if self.identity.is_due(now()) || self.open.borrow().is_none() {
            self.identity = Identity::issue(&self.authority, &server_name(self.deployment, &self.client), now())?;
            self.install()?;
        }
        if let Some(sources) = &self.sources {
            let roots = sources.read(&self.client).await?;
            // If the mesh's roots vanish, keep the old ones: removing the filters would cut every long stream in the
            // mesh.
            if roots.is_some() && roots != self.roots {
                self.roots = roots;
                self.install()?;
                self.meshed.send_replace(true);
            }
        }
        // If the Secret was emptied, this restores the authority that running pods trust.
        self.authority.clone().settle_for(self.deployment, &self.client, self.client.default_namespace()).await?;
        self.authority.publish_to(self.deployment, &self.client).await
    }

    fn install(&self) -> anyhow::Result<()> {
        self.open.send_replace(Some(self.identity.config(None)?));
        self.mesh.send_replace(
            self.roots.as_deref().map(|roots| self.identity.config(Some(roots))).transpose().context(BAD_ROOTS)?,
        );
        Ok(())
    }
}

impl RootSources {
    async fn read(&self, client: &Client) -> anyhow::Result<Option<String>> {
        let in_map = roots_in(client, &self.config_map, [&self.root_namespace, client.default_namespace()]).await?;
        // An optional volume is empty until its source exists.
        let file = self.file.as_ref().filter(|file| file.exists());
        let in_file = file.map(|file| std::fs::read_to_string(file).with_context(|| file.display().to_string()));
        Ok([in_map, in_file.transpose()?].into_iter().flatten().reduce(|first, second| format!("{first}\n{second}")))
    }
}

/// The name by which callers reach the Deployment's Service.
pub fn server_name(deployment: &str, client: &Client) -> String {
    format!("{deployment}.{}.svc", client.default_namespace())
}
