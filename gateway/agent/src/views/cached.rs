//! Bounding the processor time that readers can make the agent spend.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use byway_io::clock;

/// So however often it is asked for, a value takes a twentieth of one processor.
const REST_PER_WORK: u32 = 19;

/// A value that is kept in proportion to what it cost: a cheap one is always fresh.
pub struct Cached<T>(Mutex<Option<(Arc<T>, Duration)>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Cached<T> {
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let started = clock::thread_time();
        self.fresh()
            .map_or_else(|| Ok(self.keep(make()?, started)), Ok)
    }

    /// For a runtime with one thread and one job at a time.
    pub async fn get_or_await(&self, make: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let started = clock::thread_time();
        match self.fresh() {
            Some(value) => Ok(value),
            None => Ok(self.keep(make.await?, started)),
        }
    }

    fn fresh(&self) -> Option<Arc<T>> {
        let kept = byway_io::lock(&self.0);
        let (value, until) = kept.as_ref()?;
        (clock::now() < *until).then(|| Arc::clone(value))
    }

    fn keep(&self, value: T, started: Duration) -> Arc<T> {
        let value = Arc::new(value);
        let work = clock::thread_time().saturating_sub(started);
        *byway_io::lock(&self.0) = Some((Arc::clone(&value), clock::now() + work * REST_PER_WORK));
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// However slow the machine is, the second making can only come later.
    #[test]
    fn a_value_is_made_again_only_after_a_rest_in_proportion_to_its_cost() {
        const COST: Duration = Duration::from_millis(2);
        let cached = Cached::default();
        let make = || {
            let (made_at, started) = (clock::now(), clock::thread_time());
            while clock::thread_time() < started + COST {}
            Ok(made_at)
        };
        let first = cached.get_or_make(make).unwrap();
        let mut again = std::iter::repeat_with(|| cached.get_or_make(make).unwrap());
        let second = again.find(|it| *it != first).unwrap();
        assert!(*second >= *first + COST * REST_PER_WORK);
    }
}
