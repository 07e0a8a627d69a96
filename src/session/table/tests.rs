use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const IDLE: Duration = Duration::from_secs(600);

fn table_with(standing: PinState) -> (SessionTable, SessionKey, PodUid) {
    let (mut table, key, pod) = (SessionTable::default(), SessionKey([1; 16]), PodUid::from("a"));
    table.put(key, Pin { owner: pod.clone(), standing, started: Time(0), last_used: Time(0) });
    (table, key, pod)
}

#[test]
fn a_session_with_an_open_stream_is_never_idle() {
    let (mut table, key, pod) = table_with(PinState::Live);
    table.open(key);
    assert_eq!(table.expire(&pod, IDLE, Time(0) + IDLE * 9), []);
    table.close(key);
    assert_eq!(table.expire(&pod, IDLE, Time(0) + IDLE * 10), [key]);
}

#[test]
fn an_id_that_an_older_release_replaced_routes_and_holds_nothing() {
    let (mut table, key, pod) = table_with(PinState::Replaced);
    table.touch(key, Time(59_000));
    assert_eq!((table.count(&pod), table.pin(key).is_some()), (0, true));
    assert_eq!(table.expire(&pod, IDLE, Time(58_000) + IDLE), []);
    assert_eq!(table.expire(&pod, IDLE, Time(59_000) + IDLE), [key]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_table_agrees_with_a_plain_map(steps in prop::collection::vec((0..5u8, 0..8u8, 0..3usize, 0..3000u64), 0..200)) {
        let pods = ["a", "b", "c"].map(PodUid::from);
        let (mut table, mut model, mut now) = (SessionTable::default(), HashMap::new(), Time(0));
        for (action, key, pod, wait) in steps {
            let (key, pod) = (SessionKey([key; 16]), &pods[pod]);
            now = now + Duration::from_millis(wait * GRAIN_MS);
            match action {
                0 => {
                    table.put(key, Pin { owner: pod.clone(), standing: PinState::Live, started: now, last_used: now });
                    model.insert(key, (pod, now));
                }
                1 => {
                    table.touch(key, now);
                    model.entry(key).and_modify(|(_, used)| *used = now);
                }
                2 => prop_assert_eq!(table.remove(key).is_some(), model.remove(&key).is_some()),
                3 => {
                    table.expire(pod, IDLE, now);
                    model.retain(|_, (owner, used)| *owner != pod || *used + IDLE > now);
                }
                _ => {
                    table.forget(pod);
                    model.retain(|_, (owner, _)| *owner != pod);
                }
            }
            let uses: Vec<Time> = model.values().filter(|(owner, _)| *owner == pod).map(|(_, used)| *used).collect();
            prop_assert_eq!((table.count(pod), table.total()), (uses.len(), model.len()));
            if wait % 8 == 0 {
                table.follow_closely(pod);
                prop_assert_eq!(table.last_expiry(pod, IDLE), uses.iter().max().map(|used| *used + IDLE));
            }
        }
    }
}
