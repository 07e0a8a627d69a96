//! The order in which `ReconcileKey`s are written. Namespaces take turns, so that a busy one does not delay the others.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::cluster::index::ReconcileKey;

const AT_ONCE: usize = 64;
const AT_ONCE_PER_NAMESPACE: usize = 16;

#[derive(Default)]
pub(super) struct Queue {
    /// By namespace.
    waiting: BTreeMap<String, BTreeSet<ReconcileKey>>,
    /// Each with its namespace.
    running: HashMap<ReconcileKey, String>,
    /// The namespace that had the last turn.
    last: String,
}

impl Queue {
    /// A unit that is running is run again once it has finished.
    pub fn push(&mut self, namespace: String, unit: ReconcileKey) {
        self.waiting.entry(namespace).or_default().insert(unit);
    }

    /// The next unit to write, if there is room for one. It counts as running until [`Self::finish`].
    pub fn start(&mut self) -> Option<ReconcileKey> {
        if self.running.len() >= AT_ONCE {
            return None;
        }
        let last = self.last.as_str();
        let in_turn = [(Excluded(last), Unbounded), (Unbounded, Included(last))];
        let has_room = |namespace| self.running.values().filter(|it| *it == namespace).count() < AT_ONCE_PER_NAMESPACE;
        let (namespace, unit) = in_turn.into_iter().flat_map(|range| self.waiting.range::<str, _>(range)).find_map(
            |(namespace, units)| {
                let unit = units.iter().find(|unit| !self.running.contains_key(unit))?;
                has_room(namespace).then(|| (namespace.clone(), unit.clone()))
            },
        )?;
        let units = self.waiting.get_mut(&namespace)?;
        units.remove(&unit);
        if units.is_empty() {
            self.waiting.remove(&namespace);
        }
        self.running.insert(unit.clone(), namespace.clone());
        self.last = namespace;
        Some(unit)
    }

    pub fn finish(&mut self, unit: &ReconcileKey) {
        self.running.remove(unit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::model::Name;

    fn unit(namespace: &str, number: usize) -> ReconcileKey {
        ReconcileKey::Service(Name::new(namespace, number.to_string()))
    }

    fn fill(queue: &mut Queue, namespace: &str, count: usize) {
        (0..count).for_each(|number| queue.push(namespace.into(), unit(namespace, number)));
    }

    fn start_all(queue: &mut Queue) -> Vec<ReconcileKey> {
        std::iter::from_fn(|| queue.start()).collect()
    }

    #[test]
    fn a_namespace_whose_writes_never_finish_delays_no_other() {
        let mut queue = Queue::default();
        fill(&mut queue, "busy", 1000);
        assert_eq!(start_all(&mut queue).len(), AT_ONCE_PER_NAMESPACE);
        fill(&mut queue, "shop", 1);
        assert_eq!(start_all(&mut queue), [unit("shop", 0)]);
    }

    #[test]
    fn namespaces_take_turns_when_there_is_no_room_for_all() {
        let mut queue = Queue::default();
        ["a", "b", "c", "d", "e"].into_iter().for_each(|namespace| fill(&mut queue, namespace, 1000));
        let running = start_all(&mut queue);
        assert_eq!(running.len(), AT_ONCE);
        fill(&mut queue, "shop", 1);
        running[..6].iter().for_each(|unit| queue.finish(unit));
        assert!(start_all(&mut queue).contains(&unit("shop", 0)));
    }

    #[test]
    fn a_unit_that_changes_while_it_is_written_is_written_once_more_afterwards() {
        let mut queue = Queue::default();
        fill(&mut queue, "shop", 1);
        let running = queue.start().unwrap();
        fill(&mut queue, "shop", 1);
        fill(&mut queue, "shop", 1);
        assert_eq!(queue.start(), None);
        queue.finish(&running);
        assert_eq!(queue.start().as_ref(), Some(&running));
        queue.finish(&running);
        assert_eq!(queue.start(), None);
    }
}
