//! A replica that is behind may lack a session that another has. It has the proxy ask another replica about an unknown
//! id, and answers only if the question comes back.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::session::id::SessionKey;

const REMEMBERED_FOR: Duration = Duration::from_secs(2);
const MAX_REMEMBERED: usize = 10_000;

/// For each replica and id, when the question was passed on.
static PASSED_ON: LazyLock<Mutex<HashMap<(String, SessionKey), Instant>>> = LazyLock::new(Mutex::default);

/// Whether `replica` should pass on a question about `key`. It does so once for each id in a while.
pub(super) fn should_pass_on(replica: &str, key: SessionKey) -> bool {
    let (mut passed_on, question) = (PASSED_ON.lock(), (replica.to_owned(), key));
    if passed_on.get(&question).is_some_and(|at| at.elapsed() < REMEMBERED_FOR) {
        return false;
    }
    if passed_on.len() >= MAX_REMEMBERED {
        passed_on.clear();
    }
    passed_on.insert(question, Instant::now());
    true
}
