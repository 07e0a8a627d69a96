//! The wire format of leases and of the check-ins that keep them in use, as `leases.lua` reads and writes it.
//!
//! A grant carries a lease as `POD:RENEWAL`, where `RENEWAL` is `MILLISECONDS:SESSION:KEY,KEY`. A check-in has a line
//! `POD AGE` for each pod, with the age in milliseconds, and after it a line `RENEWAL` for each lease to renew there. The
//! answer begins with the line `void`, and has a line `pod POD` or `session SESSION` for each pod or session whose
//! leases are void. Tags and keys are hexadecimal.
//!
//! This is version 2 of the protocol. A replica of version 1 takes a check-in for an unknown gRPC method, and answers 200
//! with no body. The worker then asks as it would with no lease. A script of version 1 never checks in.

use std::time::Duration;

use axum::Router;
use axum::routing::post;
use http::StatusCode;

use crate::drain::lease_board::{Lease, LeasedPod, PodTag, SessionTag, Void};
use crate::store::keeper::Keeper;

pub(super) fn router(keeper: Keeper) -> Router {
    let check_in = move |body: String| async move {
        let void = keeper.check_in(parse(&body).ok_or(StatusCode::BAD_REQUEST)?);
        void.as_ref().map(answer).ok_or(StatusCode::SERVICE_UNAVAILABLE)
    };
    Router::new().route("/proxy/v2/check-in", post(check_in))
}

pub(super) fn lease_field(Lease { pod, session, length, ids }: &Lease) -> String {
    let ids: Vec<String> = ids.iter().map(ToString::to_string).collect();
    format!("{:x}:{}:{:x}:{}", pod.0, length.as_millis(), session.0, ids.join(","))
}

fn parse(body: &str) -> Option<Vec<LeasedPod>> {
    let millis = |text: &str| text.parse().ok().map(Duration::from_millis);
    let mut pods: Vec<LeasedPod> = Vec::new();
    for line in body.lines() {
        if let Some((tag, age)) = line.split_once(' ') {
            let pod = PodTag(u64::from_str_radix(tag, 16).ok()?);
            pods.push(LeasedPod { pod, age: millis(age)?, renewals: Vec::new() });
        } else {
            let (LeasedPod { pod, renewals, .. }, mut fields) = (pods.last_mut()?, line.splitn(3, ':'));
            let (length, session) = (millis(fields.next()?)?, u32::from_str_radix(fields.next()?, 16).ok()?);
            let ids = fields.next()?.split(',').map(|key| key.parse().ok()).collect::<Option<_>>()?;
            renewals.push(Lease { pod: *pod, session: SessionTag(session), length, ids });
        }
    }
    Some(pods)
}

fn answer(Void { pods, sessions }: &Void) -> String {
    let pods = pods.iter().map(|pod| format!("pod {:x}\n", pod.0));
    let sessions = sessions.iter().map(|session| format!("session {:x}\n", session.0));
    ["void\n".to_owned()].into_iter().chain(pods).chain(sessions).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::caching::Grant;
    use crate::envoy::cache::leased_grant_field;
    use crate::session::id::SessionKey;
    use crate::timing::TRUST;

    fn lease() -> Lease {
        let ids = vec![SessionKey([1; 16]), SessionKey([2; 16])];
        Lease { pod: PodTag(0xab), session: SessionTag(0xcd), length: Duration::from_secs(180), ids }
    }

    #[test]
    fn a_lease_comes_back_as_it_was_granted() {
        let field = lease_field(&lease());
        let (pod, renewal) = field.split_once(':').unwrap();
        let pods = parse(&format!("1f 20\n{pod} 4000\n{renewal}")).unwrap();
        assert_eq!((pods[0].pod, pods[0].renewals.len()), (PodTag(0x1f), 0));
        assert_eq!((pods[1].age, &pods[1].renewals[..]), (Duration::from_secs(4), &[lease()][..]));
        for bad in [renewal, "ab -1", "xy 1", "ab 1\n5:cd:", "ab 1\n5:cd"] {
            assert!(parse(bad).is_none(), "{bad}");
        }
    }

    #[test]
    fn a_check_in_is_answered_while_the_core_is_locked() {
        let keeper = Keeper::in_memory(Default::default());
        let request = http::Request::post("/proxy/v2/check-in").body(String::from("ab 10")).unwrap();
        let respond = async {
            let response = tower::ServiceExt::oneshot(router(keeper.clone()), request).await.unwrap();
            axum::body::to_bytes(response.into_body(), 100).await.unwrap()
        };
        assert_eq!(keeper.read(|_, _| futures::executor::block_on(respond)), "void\npod ab\n");
    }

    #[test]
    fn a_script_of_version_1_reads_a_grant_with_a_lease_as_a_short_one() {
        let field = leased_grant_field(Grant { trust: Some(TRUST), minted: false }, Some(lease()), None);
        assert!(matches!(field.split(' ').collect::<Vec<_>>()[..], ["5000", minted, ""] if minted != "+"), "{field}");
    }
}
