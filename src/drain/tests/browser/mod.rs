//! Model browsers, with parallel requests and lost responses, against servers that rotate, clear and re-sign their
//! cookies, while pods are replaced. `BROWSER_SEEDS` makes it longer.

mod jar;
mod server;
mod site;

use self::site::{Site, USERS};

fn browse(seed: u64, session: &str) -> Site {
    let mut site = Site::new(seed, session);
    for tick in 1..=1000 {
        site.browse();
        site.tick();
        if tick % 80 == 0 {
            site.replace_a_pod();
        }
    }
    site
}

#[test]
fn no_request_leaves_its_pod_and_each_pod_ends_with_its_last_user() {
    for seed in 0..std::env::var("BROWSER_SEEDS").map_or(8, |count| count.parse().unwrap()) {
        let mut site = browse(seed, "cookie:sid");
        let (held, found) = (site.close(), &site.findings);
        assert_eq!((found.off_their_pod, found.early_releases, held.len()), (0, 0, 0), "seed {seed}: {found:?}");
        assert_eq!(found.most_sessions, USERS, "seed {seed}");
        assert!(found.pages > 300 && found.releases == 15, "seed {seed}: {found:?}");
    }
}

#[test]
fn sessions_break_when_the_setting_names_another_cookie() {
    let found = browse(0, "cookie:other").findings;
    assert!(found.off_their_pod > 100 && found.early_releases > 0, "{found:?}");
}
