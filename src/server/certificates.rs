//! Keeps our certificate fresh, the webhook trusted, and the mesh's roots current.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use rustls::ServerConfig;
use tokio::sync::watch;

use super::in_cluster::IstioOptions;
use super::tls::Identity;
use crate::cluster::authority::Authority;
use crate::cluster::istio::mesh_roots;
use crate::store::keeper::now;

const CHECK_EVERY: Duration = Duration::from_secs(5);

pub struct Certificates {
    client: Client,
    authority: Authority,
    name: String,
    istio: Option<IstioOptions>,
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
    pub fn new(
        client: Client,
        authority: Authority,
        name: String,
        istio: Option<IstioOptions>,
    ) -> anyhow::Result<Self> {
        let identity = Identity::issue(&authority, &name, now())?;
        let (roots, open, mesh, meshed) = Default::default();
        Ok(Self { client, authority, name, istio, identity, roots, open, mesh, meshed })
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if let Err(error) = self.refresh().await {
                tracing::warn!("cannot check the certificates, and tries again: {error:#}");
            }
        }
    }

    pub async fn refresh(&mut self) -> anyhow::Result<()> {
        if self.identity.is_due(now()) || self.open.borrow().is_none() {
            self.identity = Identity::issue(&self.authority, &self.name, now())?;
            self.install()?;
        }
        if let Some(istio) = &self.istio {
            let roots = mesh_roots(&self.client, [&istio.root_namespace, self.client.default_namespace()]).await?;
            // If the mesh's roots vanish, keep the old ones: removing the filters would cut every long stream in the
            // mesh.
            if roots.is_some() && roots != self.roots {
                self.roots = roots;
                self.install()?;
                self.meshed.send_replace(true);
            }
        }
        // If the Secret was emptied, this restores the authority that running pods trust.
        self.authority.clone().settle(&self.client, self.client.default_namespace()).await?;
        self.authority.publish(&self.client).await
    }

    fn install(&self) -> anyhow::Result<()> {
        self.open.send_replace(Some(self.identity.config(None)?));
        self.mesh.send_replace(self.roots.as_deref().map(|roots| self.identity.config(Some(roots))).transpose()?);
        Ok(())
    }
}
