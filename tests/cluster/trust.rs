//! Each refusal, beside the call that is allowed.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use drainkeeper::cluster::authority::provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{AlertDescription, ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio_rustls::TlsConnector;

use crate::kube::workload::{Spec, Workload};
use crate::kube::{get, list, meshed, own_pods, text, try_run};
use crate::support::sessions::{Kind, Session};
use crate::support::{DRAINKEEPER, output, until};

/// A service account that may do `verbs` to the pods of the workload's namespace.
async fn account(workload: &Workload, name: &str, verbs: &str) {
    workload.kubectl(&format!("create serviceaccount {name}")).await;
    workload.kubectl(&format!("create role {name} --verb {verbs} --resource pods")).await;
    workload
        .kubectl(&format!("create rolebinding {name} --role {name} --serviceaccount {}:{name}", workload.namespace))
        .await;
}

async fn curl(port: u16, path: &str, args: &[&str]) -> Result<String, String> {
    let ip = text(&own_pods("coordinator").await[0]["status"]["podIP"]);
    output(Command::new("curl").args(["-sSki", "--max-time", "20", &format!("https://{ip}:{port}{path}")]).args(args))
        .await
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn each_caller_gets_only_what_is_its_own() {
    let (ours, theirs) = tokio::join!(Spec::new("tenant").deploy(), Spec::new("neighbour").deploy());
    let session = Session::open(&ours.client, Kind::Header).await;
    ours.delete(&session.pod).await;
    until("the drain", 30, async || (ours.drain_of(&session.pod).await["phase"] == "DRAINING").then_some(())).await;
    a_hook_speaks_only_for_its_pod(&ours, &session.pod).await;
    the_mesh_port_takes_only_the_meshs_certificates().await;
    the_api_follows_rbac(&ours, &theirs, &session.pod).await;
}

async fn a_hook_speaks_only_for_its_pod(workload: &Workload, draining: &str) {
    let ask = async |flags: &str| {
        let token = workload.kubectl(&format!("create token default {flags}")).await;
        let (token, report) =
            (format!("authorization: Bearer {}", token.trim()), json!({ "appExited": false }).to_string());
        curl(8443, "/hook/v1/hold", &["-H", &token, "-H", "content-type: application/json", "-d", &report])
            .await
            .unwrap()
    };
    let bound = |pod: &str| format!("--bound-object-kind Pod --bound-object-name {pod}");
    let other = workload.only_pod().await.name;
    assert!(ask(&format!("--audience drainkeeper {}", bound(draining))).await.contains("\"held\""));
    assert!(ask(&format!("--audience drainkeeper {}", bound(&other))).await.contains("\"notDeleted\""));
    for flags in ["--audience drainkeeper".to_owned(), bound(draining)] {
        assert!(ask(&flags).await.starts_with("HTTP/2 401"), "{flags}");
    }
    let anonymous = curl(8443, "/hook/v1/hold", &["-H", "content-type: application/json", "-d", "{}"]).await.unwrap();
    assert!(anonymous.starts_with("HTTP/2 401"));
}

async fn secret(namespace: &str, name: &str, key: &str) -> Vec<u8> {
    let secret = get(&format!("/api/v1/namespaces/{namespace}/secrets/{name}")).await;
    BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()
}

/// A workload's key and certificate in PEM, signed by istiod's authority or else by itself.
async fn workload_identity(by_istiod: bool) -> String {
    let (dir, mut openssl) = (tempfile::tempdir().unwrap(), Command::new("openssl"));
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout - -days 1 -subj /O=test \
                   -addext basicConstraints=CA:FALSE -addext subjectAltName=URI:spiffe://cluster.local/ns/a/sa/b";
    openssl.args(request.split_whitespace()).current_dir(&dir);
    if by_istiod {
        for (flag, file) in [("-CA", "ca-cert.pem"), ("-CAkey", "ca-key.pem")] {
            std::fs::write(dir.path().join(file), secret("istio-system", "istio-ca-secret", file).await).unwrap();
            openssl.args([flag, file]);
        }
    }
    output(&mut openssl).await.unwrap()
}

#[derive(Debug, PartialEq)]
enum Reception {
    Answered,
    Alert(AlertDescription),
    Closed,
}

/// How a port that is listening receives a request from a caller with this key and certificate.
async fn reception(port: u16, identity: Option<&str>) -> Reception {
    let mut roots = RootCertStore::empty();
    let authority = secret("drainkeeper", "drainkeeper-authority", "ca.crt").await;
    roots.add(CertificateDer::from_pem_slice(&authority).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots);
    let config = match identity.map(str::as_bytes) {
        Some(pem) => {
            let chain = vec![CertificateDer::from_pem_slice(pem).unwrap()];
            config.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(pem).unwrap()).unwrap()
        }
        None => config.with_no_client_auth(),
    };
    let ip = text(&own_pods("coordinator").await[0]["status"]["podIP"]);
    let socket = TcpStream::connect((ip, port)).await.expect("nothing listens there");
    let exchange = async {
        let name = "drainkeeper.drainkeeper.svc".try_into().unwrap();
        let mut stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
        // In TLS 1.3 the alert comes after the client's side of the handshake, so it is the read that reports it.
        let _ = stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await;
        stream.read_u8().await
    };
    match exchange.await.as_ref().map_err(|error| error.get_ref().and_then(|cause| cause.downcast_ref())) {
        Ok(_) => Reception::Answered,
        Err(Some(rustls::Error::AlertReceived(alert))) => Reception::Alert(*alert),
        Err(Some(other)) => panic!("{other}"),
        Err(None) => Reception::Closed,
    }
}

async fn the_mesh_port_takes_only_the_meshs_certificates() {
    let stranger = workload_identity(false).await;
    assert_eq!(reception(8443, None).await, Reception::Answered);
    let refused = [reception(7443, None).await, reception(7443, Some(&stranger)).await];
    if meshed().await {
        assert_eq!(refused, [AlertDescription::CertificateRequired, AlertDescription::UnknownCA].map(Reception::Alert));
        assert_eq!(reception(7443, Some(&workload_identity(true).await)).await, Reception::Answered);
    } else {
        // There is no authority to trust, so no handshake begins.
        assert_eq!(refused, [Reception::Closed, Reception::Closed]);
    }
}

/// The response to a valid call of `ListDrains`, with its trailers.
async fn list_drains(args: &[&str]) -> String {
    // gRPC's frame for a message with no field set.
    let message = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&message, [0; 5]).unwrap();
    let call = ["-H", "content-type: application/grpc", "--data-binary", &format!("@{}", message.path().display())];
    curl(8443, "/drainkeeper.v1.Drains/ListDrains", &[&call, args].concat()).await.unwrap()
}

async fn the_api_follows_rbac(ours: &Workload, theirs: &Workload, draining: &str) {
    tokio::join!(account(ours, "viewer", "list"), account(ours, "operator", "list,delete"));
    let token = async |flags: &str| ours.kubectl(&format!("create token {flags}")).await.trim().to_owned();
    let bearer = format!("authorization: Bearer {}", token("viewer --audience drainkeeper").await);
    let (anonymous, known) = (list_drains(&[]).await, list_drains(&["-H", &bearer]).await);
    assert!(anonymous.contains("grpc-status: 16") && !anonymous.contains(draining), "{anonymous}");
    assert!(known.contains("grpc-status: 0") && known.contains(draining), "{known}");
    for (bad, cause) in
        [(token("operator").await, "not valid"), ("login.guess".into(), "not valid"), (" ".into(), "no bearer token")]
    {
        let error = output(Command::new(DRAINKEEPER).args(["status", "--token", &bad])).await.unwrap_err();
        assert!(error.contains(cause) && error.contains("--audience drainkeeper"), "{error}");
    }

    // With a kubeconfig of its own.
    let mut config: Value =
        serde_json::from_str(&try_run("kubectl", "config view --raw -o json").await.unwrap()).unwrap();
    config["users"][0]["user"] = json!({ "token": token("viewer").await });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let viewer =
        async |line: &str| try_run(DRAINKEEPER, &format!("{line} --kubeconfig {}", file.path().display())).await;
    let seen = viewer("services").await.unwrap();
    assert!(seen.contains(&ours.namespace) && !seen.contains(&theirs.namespace), "{seen}");
    assert!(viewer(&format!("status -n {}", theirs.namespace)).await.unwrap_err().contains("may not list pods"));
    assert!(viewer(&format!("release {draining}")).await.unwrap_err().contains("may not delete pods"));

    let flag = format!("--token {}", token("operator --audience drainkeeper").await);
    let operator = async |line: &str| try_run(DRAINKEEPER, &format!("{line} {flag}")).await;
    let neighbour = theirs.only_pod().await.name;
    assert!(operator(&format!("drain {}/{neighbour}", theirs.namespace)).await.unwrap_err().contains("may not delete"));
    assert!(operator(&format!("drain {neighbour}")).await.unwrap_err().contains("is in no service"));
    operator(&format!("release {draining}")).await.unwrap();
    ours.gone(draining, 30).await;

    let logins = list("/apis/certificates.k8s.io/v1/certificatesigningrequests").await;
    assert!(
        logins.iter().all(|login| !text(&login["spec"]["username"]).ends_with(":viewer")),
        "a login was left behind"
    );
    assert!(
        get("/apis/networking.k8s.io/v1/namespaces/drainkeeper/networkpolicies/drainkeeper-valkey").await.is_object()
    );
}
