//! A map that forgets what is not renewed, as it fills or ages.
//!
//! It is only looked up, never walked, so no output depends on its order.

use std::hash::Hash;

use foldhash::HashMap;

/// Two generations, of up to `CAPACITY` entries each.
pub struct Recent<K, V, const CAPACITY: usize = { 1 << 15 }> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K, V, const CAPACITY: usize> Default for Recent<K, V, CAPACITY> {
    fn default() -> Self {
        Self { young: HashMap::default(), old: HashMap::default() }
    }
}

impl<K: Hash + Eq, V, const CAPACITY: usize> Recent<K, V, CAPACITY> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn contains(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.young.len() >= CAPACITY {
            self.age();
        }
        self.young.insert(key, value);
    }

    /// The value for a key, which is renewed, or a new default one.
    pub fn entry(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        if self.young.len() >= CAPACITY {
            self.age();
        }
        self.young.entry(key).or_insert_with_key(|key| self.old.remove(key).unwrap_or_default())
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let old = (!self.old.is_empty()).then(|| self.old.remove(key)).flatten();
        self.young.remove(key).or(old)
    }

    pub fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) {
        for map in [&mut self.young, &mut self.old] {
            map.retain(|key, value| keep(key, value));
        }
    }

    /// The number of entries. A key that is in both generations counts twice.
    pub fn len(&self) -> usize {
        self.young.len() + self.old.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Ages it sooner than its capacity would, once it has `most` young entries.
    pub fn age_past(&mut self, most: usize) {
        if self.young.len() >= most {
            self.age();
        }
    }

    pub fn age(&mut self) {
        self.old = std::mem::take(&mut self.young);
    }
}
