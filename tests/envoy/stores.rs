//! The stores that a user may bring, and those that must be refused.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::{Resource, Rlimit, Signal, prlimit};

use super::replicas::Scene;
use super::rig::Rig;
use super::routing::BY_HEADER;
use super::valkey::Valkey;
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::{output, until};

#[tokio::test]
async fn a_valkey_with_tls_and_a_password() {
    let mut rig = Rig::with_backends(3).await;
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    let (authority, key) =
        (CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new([rig.ip.to_string()]).unwrap().signed_by(&key, &authority).unwrap();
    let [roots, certificate, key] = [("ca", authority.pem()), ("crt", certificate.pem()), ("key", key.serialize_pem())]
        .map(|(name, pem)| {
            std::fs::write(rig.path(name), pem).unwrap();
            rig.path(name).display().to_string()
        });
    let mut valkey = Valkey::on(rig.ip);
    let tls = format!("tls-port 6380\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no");
    valkey.start(6379, &format!("{tls}\nrequirepass hunter2")).await;
    let store = format!("rediss://{}:6380", rig.ip);

    rig.flags = vec![format!("--store={store}")];
    for (env, complaint) in [
        (("DRAINKEEPER_STORE_PASSWORD", "hunter2".to_owned()), "certificate"),
        (("SSL_CERT_FILE", roots.clone()), "auth"),
    ] {
        rig.env = vec![env];
        rig.spawn_replica(0);
        until(complaint, 20, async || rig.log().to_lowercase().contains(complaint).then_some(())).await;
        rig.stop_replica(0, Signal::TERM).await;
    }

    rig.env = vec![("DRAINKEEPER_STORE_PASSWORD", "hunter2\n".into()), ("SSL_CERT_FILE", roots)];
    let scene = Scene::on(rig, store).await;
    assert!(!scene.rig.log().contains("hunter2"));
    scene.finish("TLS and a password").await;
}

#[tokio::test]
async fn a_failover_under_sentinel_breaks_no_session() {
    let rig = Rig::with_backends(3).await;
    let (mut valkey, ip) = (Valkey::on(rig.ip), rig.ip);
    valkey.start(6379, "repl-diskless-sync-delay 0").await;
    valkey.start(6380, &format!("replicaof {ip} 6379")).await;
    until("replication", 20, async || {
        valkey.cli(6379, "INFO replication").await.contains("state=online").then_some(())
    })
    .await;
    valkey
        .start(26379, &format!("sentinel monitor main {ip} 6379 1\nsentinel down-after-milliseconds main 2000"))
        .await;
    let mut scene = Scene::on(rig, format!("redis+sentinel://{ip}/main")).await;
    valkey.kill(6379).await;
    scene.wait_for_store(true).await;
    scene.wait_for_store(false).await;
    scene.replace_replicas(Signal::TERM).await;
    scene.finish("a Sentinel's failover").await;
}

#[tokio::test]
async fn a_valkey_cluster() {
    let rig = Rig::with_backends(3).await;
    let (mut valkey, ip) = (Valkey::on(rig.ip), rig.ip);
    for port in [6379, 6380, 6381] {
        valkey.start(port, &format!("cluster-enabled yes\ncluster-announce-ip {ip}")).await;
    }
    valkey.cli(6379, &format!("--cluster create {ip}:6379 {ip}:6380 {ip}:6381 --cluster-yes")).await;
    Scene::on(rig, format!("redis+cluster://{ip}:6379,{ip}:6380")).await.finish("a Cluster").await;
}

#[tokio::test]
async fn a_newer_or_damaged_valkey_store_is_refused_and_left_as_it_was() {
    let mut rig = Rig::bare();
    let valkey = rig.use_valkey().await;
    rig.write_services(BY_HEADER, 0..1);
    rig.start_coordinator().await;
    rig.stop_replica(0, Signal::TERM).await;
    for (damage, message) in [
        ("HSET {drainkeeper}:records 2uid nonsense", "it cannot be read"),
        ("HSET {drainkeeper}:meta format 99", "it has format 99"),
        ("DEL {drainkeeper}:meta", "no format version"),
    ] {
        valkey.cli(6379, damage).await;
        let contents = async || {
            valkey.cli(6379, "HGETALL {drainkeeper}:records").await
                + &valkey.cli(6379, "HGETALL {drainkeeper}:meta").await
        };
        let before = contents().await;
        let error = output(&mut rig.serve_command(0)).await.unwrap_err();
        assert!(error.contains(message) && error.contains("delete the keys {drainkeeper}:*"), "{error}");
        assert_eq!(contents().await, before);
    }
}

#[tokio::test]
async fn a_full_disk_degrades_to_memory_and_says_so() {
    let mut rig = Rig::start_with(BY_HEADER, 3, |rig| rig.cache = false).await;
    let stored = Session::open_many(&rig.client, Kind::MintedHeader, 30).await;
    assert_eq!(rig.metric(0, "store_failed").await, Some(0));
    prlimit(Some(rig.pid(0)), Resource::Fsize, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
    let in_memory = Session::open_many(&rig.client, Kind::MintedHeader, 30).await;
    assert_eq!(count_broken(&rig.client, &in_memory).await, 0);
    assert_eq!(rig.metric(0, "store_failed").await, Some(1));
    assert!(rig.log().contains("sessions are kept in memory only"));

    rig.kill_coordinator().await;
    rig.start_coordinator().await;
    rig.wait_until_asked().await;
    assert_eq!(count_broken(&rig.client, &stored).await, 0);
}
