//! A replica that is behind may lack a session that another has. It has the proxy ask another replica about an unknown
//! id, and answers only if that same question comes back.

use std::collections::HashSet;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::envoy::chain::ATTEMPTS;
use crate::session::id::SessionKey;

/// A question comes back within seconds or not at all, so the list is simply emptied when it is this long.
const MAX_REMEMBERED: usize = 50_000;

/// The replica, the request's stamp and the id of each question that was passed on.
static PASSED_ON: LazyLock<Mutex<HashSet<(String, u64, SessionKey)>>> = LazyLock::new(Mutex::default);

/// Whether the proxy tries often enough to come back to a replica after asking each of them, with one try to spare.
pub(super) fn can_come_back(replicas: usize) -> bool {
    (2..ATTEMPTS - 1).contains(&replicas)
}

/// Whether `replica` should pass on the question about `key` from the request with this stamp.
pub(super) fn should_pass_on(replica: &str, stamp: u64, key: SessionKey) -> bool {
    let mut passed_on = PASSED_ON.lock();
    if passed_on.len() >= MAX_REMEMBERED {
        passed_on.clear();
    }
    passed_on.insert((replica.into(), stamp, key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_with_an_id_is_passed_on_once() {
        let asks = [1, 2, 1, 3, 2].map(|stamp| should_pass_on("a", stamp, SessionKey([1; 16])));
        assert_eq!(asks, [true, true, false, true, false]);
    }
}
