//! Property tests: the records of a history give one table in any order, and a session's ids are bounded.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::*;
use crate::drain::record::Record;
use crate::session::id::{SessionId, SessionKey};
use crate::session::table::{IdRecord, KEPT_IDS};

fn world() -> World {
    World::of(service(&[("session", "cookie:sid"), ("ended-by", "DELETE"), ("idle-timeout", "1h")]), 3)
}

fn take_records(world: &mut World) -> Vec<Record> {
    world.fleet.take_outbox().records.into_iter().filter(|record| record.table().is_some()).collect()
}

/// When a single id was last carried is only a hint for which ids to keep, and is left out.
fn table(world: &World) -> BTreeMap<SessionKey, IdRecord> {
    let records = (0..=u8::MAX)
        .flat_map(|page| world.fleet.session_records(&chat(), &world.fleet.sessions_in_page(&chat(), page)));
    let by_id = |record| {
        let Record::Id(_, mut record) = record else { panic!("not an id") };
        record.id.used = Time(0);
        (record.id.key, record)
    };
    records.map(by_id).collect()
}

fn replica_of(writer: &World, records: &[Record]) -> World {
    let mut replica = World { now: writer.now, ..world() };
    records.iter().for_each(|record| replica.fleet.absorb_record(record.clone(), replica.now));
    replica
}

/// Each record at least once, and some of them three times.
fn jumbled(records: &[Record], rng: &mut StdRng) -> Vec<Record> {
    let mut all: Vec<Record> =
        records.iter().flat_map(|record| vec![record.clone(); rng.random_range(1..=3)]).collect();
    all.shuffle(rng);
    all
}

/// Clients bring ids, pods mint, repeat, clear and end them, answers come late, and sessions move off unready pods.
fn history(rng: &mut StdRng) -> World {
    let (mut world, mut open) = (world(), Vec::new());
    let mut ids: Vec<String> = (0..3).map(|n| format!("own-{n}")).collect();
    for step in 0..60 {
        let count = rng.random_range(0..=2);
        let sent: Vec<String> = (0..count).map(|_| format!("sid={}", ids.choose(rng).unwrap())).collect();
        let method = if rng.random_bool(0.1) { "DELETE" } else { "GET" };
        open.push(world.begin(&[(":method", method), (":path", "/a/b"), ("cookie", &sent.join("; "))]));
        while !open.is_empty() && rng.random_bool(0.6) {
            let mut exchange = open.swap_remove(rng.random_range(0..open.len()));
            let value = match rng.random_range(0..6) {
                0 => String::new(),
                1 => "null".into(),
                _ => format!("minted-{}", ids.len()),
            };
            let name = if rng.random_bool(0.7) { "sid" } else { "other" };
            let field = format!("{name}={value}; Path={}", ["/", "/a"].choose(rng).unwrap());
            ids.extend(value.starts_with("minted").then_some(value));
            let pod = (1..=3).find(|n| exchange.route == pinned(*n)).unwrap_or(rng.random_range(1..=3));
            world.answer(&mut exchange, pod, &[(":status", "200"), ("set-cookie", &field)]);
            world.fleet.finish(&mut exchange, world.now);
        }
        if step == 30 {
            world.apply(PodSpec { health: Health::Unready, ..pod(1) });
            world.wait(61);
        }
        world.wait(1);
    }
    world
}

#[test]
fn any_order_repetition_or_replay_of_the_records_gives_the_same_table() {
    let (mut moves, mut ends) = (0, 0);
    for seed in 0..40 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut writer = history(rng);
        let records = take_records(&mut writer);
        moves += writer.fleet.counters().sessions_moved;
        ends += records.iter().filter(|record| matches!(record, Record::Removal(..))).count();

        let expected = table(&replica_of(&writer, &records));
        // Uses travel in records of their own.
        let without_use = |mut record: IdRecord| {
            record.pin.last_used = Time(0);
            record
        };
        assert_same(expected.values().cloned().map(without_use), table(&writer).into_values().map(without_use), seed);

        let replayed = [&records[..], &records[..rng.random_range(0..records.len())]].concat();
        let reversed = records.iter().rev().cloned().collect();
        for order in [replayed, reversed, jumbled(&records, rng), jumbled(&records, rng)] {
            assert_same(table(&replica_of(&writer, &order)).into_values(), expected.values().cloned(), seed);
        }
    }
    assert!(moves > 20 && ends > 100, "{moves} moves and {ends} ends");
}

#[track_caller]
fn assert_same(left: impl Iterator<Item = IdRecord>, right: impl Iterator<Item = IdRecord>, seed: u64) {
    let (left, right): (Vec<_>, Vec<_>) = (left.collect(), right.collect());
    let only_in = |one: &[IdRecord], other: &[IdRecord]| one.iter().find(|record| !other.contains(record)).cloned();
    assert_eq!((only_in(&left, &right), only_in(&right, &left)), (None, None), "seed {seed}");
}

#[test]
fn a_session_is_bounded_however_its_ids_change_and_in_whatever_order_they_are_heard_of() {
    for (seed, paths) in [(0, 1), (1, 5), (2, 1000)] {
        let (rng, mut writer) = (&mut StdRng::seed_from_u64(seed), world());
        writer.call(&[], 1, &[(":status", "200"), ("set-cookie", "sid=0; Path=/")]);
        for n in 1..=500 {
            let (sent, path) = (format!("sid={}", n - rng.random_range(1..=n.min(8))), rng.random_range(0..paths));
            let (new, again) = (format!("sid={n}; Path=/{path}"), format!("sid=0; Path=/again/{path}"));
            writer.now = writer.now + Duration::from_millis(10);
            writer.call(&[("cookie", &sent)], 1, &[(":status", "200"), ("set-cookie", &new), ("set-cookie", &again)]);
        }
        let records = take_records(&mut writer);
        let mut shuffled = records.clone();
        shuffled.shuffle(rng);
        let replicas = [replica_of(&writer, &records), replica_of(&writer, &shuffled)];
        for (world, limit) in [(&writer, 3 * KEPT_IDS), (&replicas[0], 3 * KEPT_IDS), (&replicas[1], 5 * KEPT_IDS)] {
            let ids = table(world);
            assert!(ids.len() <= limit && ids.values().all(|it| it.id.slots.len() <= 8), "{} ids", ids.len());
            let key = |n: usize| world.fleet.key().hash(&SessionId::new(&n.to_string()).unwrap());
            let table = &world.fleet.service(&chat()).unwrap().table;
            assert_eq!((0..=500).filter(|n| table.pin(key(*n)).is_some()).count(), ids.len());
            assert!(table.total() == 1 && (501 - KEPT_IDS..=500).all(|n| ids.contains_key(&key(n))), "seed {seed}");
        }
    }
}
