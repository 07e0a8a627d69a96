//! How a client command reaches the coordinator.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::cluster::login::log_in;
use crate::cluster::pod::PodInfo;
use crate::cluster::{US, is_status, plain};
use crate::server::proto::drains_client::DrainsClient;
use crate::server::proto::lookup_client::LookupClient;

pub const LOCAL: &str = "127.0.0.1:7070";
const API_PORT: u16 = 7070;
const ASK_ADMIN: &str = "ask to be listed in the chart's value api.clients";
const TIMEOUT: Duration = Duration::from_secs(10);

pub type Client = DrainsClient<InterceptedService<Channel, Bearer>>;

#[derive(Args, Clone)]
pub struct Connection {
    /// The coordinator's address [default: found through the kubeconfig, or 127.0.0.1:7070 if there is no kubeconfig]
    #[arg(long, value_name = "ADDR", env = "DRAINKEEPER_SERVER")]
    server: Option<Server>,
    /// Authenticate with this token, whose audience must be drainkeeper, instead of as the kubeconfig's user
    #[arg(long, env = "DRAINKEEPER_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Args, Clone)]
pub struct Cluster {
    /// The kubeconfig context to use [default: the current context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file to use [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Cluster {
    pub async fn require(&self) -> anyhow::Result<kube::Client> {
        self.client().await?.context("there is no kubeconfig; set KUBECONFIG, or give --kubeconfig")
    }

    async fn client(&self) -> anyhow::Result<Option<kube::Client>> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = match (&self.kubeconfig, &self.context) {
            (Some(path), _) => {
                let file = Kubeconfig::read_from(path).context("--kubeconfig")?;
                Some(kube::Config::from_custom_kubeconfig(file, &options).await.context("--kubeconfig")?)
            }
            (None, Some(_)) => Some(
                kube::Config::from_kubeconfig(&options)
                    .await
                    .context("--context; see `kubectl config get-contexts`")?,
            ),
            (None, None) => kube::Config::infer().await.ok(),
        };
        Ok(config.map(kube::Client::try_from).transpose()?)
    }
}

impl Connection {
    /// `None` if the coordinator is not reached through Kubernetes.
    pub async fn cluster(&self) -> anyhow::Result<Option<kube::Client>> {
        if self.server.is_some() { Ok(None) } else { self.cluster.client().await }
    }

    /// For a command that needs Kubernetes itself, however it reaches the coordinator.
    pub async fn require_cluster(&self) -> anyhow::Result<kube::Client> {
        self.cluster.require().await
    }

    pub async fn open(&self) -> anyhow::Result<Client> {
        Ok(DrainsClient::new(self.connect().await?).max_decoding_message_size(usize::MAX))
    }

    pub async fn open_lookup(&self) -> anyhow::Result<LookupClient<InterceptedService<Channel, Bearer>>> {
        Ok(LookupClient::new(self.connect().await?))
    }

    async fn connect(&self) -> anyhow::Result<InterceptedService<Channel, Bearer>> {
        let mut token = self.token.clone();
        let channel = match (&self.server, self.cluster().await?) {
            (Some(server), _) => direct(&server.to_string()).await?,
            (None, None) => direct(LOCAL).await.context("there is no kubeconfig")?,
            (None, Some(cluster)) => {
                let channel = through_cluster(cluster.clone()).await?;
                if token.is_none() {
                    token =
                        Some(log_in(cluster).await.with_context(|| format!("cannot prove who you are; {ASK_ADMIN}"))?);
                }
                channel
            }
        };
        let field = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
        let bearer = Bearer(field.context("--token: is not a token; copy it from `kubectl create token`")?);
        Ok(InterceptedService::new(channel, bearer))
    }
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        if let Some(field) = &self.0 {
            request.metadata_mut().insert("authorization", field.clone());
        }
        Ok(request)
    }
}

/// Lists the coordinator's pods. Their namespace is read from the webhook configuration, so the caller needs no right
/// to list pods in all namespaces.
async fn coordinators(client: &kube::Client) -> anyhow::Result<Vec<PodInfo>> {
    let find = async {
        let webhooks = Api::<MutatingWebhookConfiguration>::all(client.clone()).get_opt(US).await?;
        let service = webhooks.and_then(|found| found.webhooks?.into_iter().next()?.client_config.service);
        let Some(service) = service else { return Ok(Vec::new()) };
        let ours =
            ListParams::default().labels("app.kubernetes.io/name=drainkeeper,app.kubernetes.io/component=coordinator");
        kube::Result::Ok(Api::<Pod>::namespaced(client.clone(), &service.namespace).list(&ours).await?.items)
    };
    let unreachable =
        "cannot look for the coordinator in the kubeconfig's cluster; check the context, or give --server";
    match tokio::time::timeout(TIMEOUT, find).await.context(unreachable)? {
        Ok(pods) => Ok(pods.iter().map(PodInfo::from).collect()),
        Err(error) if is_status(&error, 403) => {
            Err(plain(error)).context(format!("cannot look for the coordinator; {ASK_ADMIN}"))
        }
        Err(error) => Err(anyhow!("{}", root_cause(&error))).context(unreachable),
    }
}

async fn direct(server: &str) -> anyhow::Result<Channel> {
    let channel = endpoint(server)?.connect().await.map_err(|error| anyhow!("{}", root_cause(&error)));
    channel.with_context(|| format!("no coordinator answers at {server}; start `drainkeeper serve`, or give --server"))
}

/// Connects through a port-forward, which works with every kind of kubeconfig and lets Kubernetes decide who may
/// connect.
async fn through_cluster(client: kube::Client) -> anyhow::Result<Channel> {
    let pod = coordinators(&client).await?.into_iter().find(|pod| pod.ready && pod.deletion.is_none());
    let name = pod
        .context("no coordinator is ready in the kubeconfig's cluster; install the Helm chart, or give --server")?
        .name;
    let (pods, pod) = (Api::<Pod>::namespaced(client, &name.namespace), name.name.clone());
    let connector = tower::service_fn(move |_| {
        let (pods, pod) = (pods.clone(), pod.clone());
        async move {
            pods.portforward(&pod, &[API_PORT]).await?.take_stream(API_PORT).map(TokioIo::new).context("no stream")
        }
    });
    let channel =
        endpoint(LOCAL)?.connect_with_connector(connector).await.map_err(|error| anyhow!("{}", root_cause(&error)));
    channel.with_context(|| format!("cannot reach the coordinator {name}; {ASK_ADMIN}"))
}

fn endpoint(authority: &str) -> anyhow::Result<Endpoint> {
    let endpoint = Endpoint::from_shared(format!("http://{authority}"))?;
    Ok(endpoint
        .connect_timeout(TIMEOUT)
        .timeout(TIMEOUT)
        .http2_keep_alive_interval(TIMEOUT)
        .keep_alive_timeout(TIMEOUT))
}

/// Turns a status into an error for the user. The API's own errors are whole sentences, and are shown as they are. Any
/// other status is a failure to reach the coordinator.
pub fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::NotFound
        | Code::InvalidArgument
        | Code::FailedPrecondition
        | Code::Aborted
        | Code::PermissionDenied
        | Code::Unauthenticated => {
            anyhow!("{}", status.message())
        }
        _ => anyhow!("the coordinator did not answer: {}", root_cause(&status)),
    }
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

/// `HOST:PORT`, with or without `http://`.
#[derive(Clone)]
pub struct Server {
    pub host: String,
    pub port: u16,
}

impl FromStr for Server {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let authority = text.trim_start_matches("http://").trim_end_matches('/').parse::<http::uri::Authority>().ok();
        let server = authority
            .and_then(|at| Some(Self { host: at.host().trim_matches(['[', ']']).into(), port: at.port_u16()? }));
        server.filter(|server| !server.host.is_empty()).ok_or("is not HOST:PORT; write one such as 127.0.0.1:7070")
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}
