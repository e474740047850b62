//! Threads for work that must not block a step.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::oneshot;

/// Compiling a schema recurses as deeply as the schema nests.
const STACK_BYTES: usize = 16 << 20;
/// It leaves a thread a few percent of a core that the model uses too.
#[cfg(target_os = "linux")]
const LOW_PRIORITY_NICENESS: i32 = 15;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// On Linux, its threads yield to all others.
    Low,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueFullError;

/// A fixed number of threads, which take jobs in order of arrival.
#[derive(Clone)]
pub struct WorkerPool(Option<crossbeam_channel::Sender<Job>>);

impl WorkerPool {
    /// Runs each job at once, on the thread that submits it.
    pub const INLINE: Self = Self(None);

    pub fn spawn_workers(
        name: &str,
        thread_count: usize,
        max_queued_jobs: usize,
        priority: Priority,
    ) -> std::io::Result<Self> {
        let (sender, jobs) = crossbeam_channel::bounded::<Job>(max_queued_jobs);
        for _ in 0..thread_count {
            let jobs = jobs.clone();
            std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
                if priority == Priority::Low {
                    lower_priority();
                }
                jobs.into_iter().for_each(|job| job());
            })?;
        }
        Ok(Self(Some(sender)))
    }

    /// The receiver fails if the work panics. Work that has yet to start is skipped once it is dropped.
    pub fn submit_job<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<oneshot::Receiver<T>, QueueFullError> {
        let (sender, receiver) = oneshot::channel();
        let job = move || {
            if !sender.is_closed()
                && let Ok(result) = catch_unwind(AssertUnwindSafe(work))
            {
                let _ = sender.send(result);
            }
        };
        match &self.0 {
            Some(jobs) => jobs.try_send(Box::new(job)).map_err(|_| QueueFullError)?,
            None => job(),
        }
        Ok(receiver)
    }
}

/// Elsewhere, niceness belongs to the whole process.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    if let Err(error) = rustix::process::nice(LOW_PRIORITY_NICENESS) {
        tracing::warn!(
            "cannot lower a thread's priority, so slow schema compiles may slow generation: {error}"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn worker_pool_bounds_its_queue_skips_cancelled_jobs_and_survives_a_panic() {
        let pool = WorkerPool::spawn_workers("test", 1, 2, Priority::Low).unwrap();
        let ((start_sender, start_receiver), (release, release_receiver)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let (second_start_sender, first) =
            (start_sender.clone(), move || (start_sender.send(()), release_receiver.recv().unwrap()));
        let panicking = pool.submit_job(first).unwrap();
        start_receiver.recv().unwrap();
        drop(pool.submit_job(move || second_start_sender.send(())).unwrap());
        let last = pool.submit_job(|| 7).unwrap();
        assert!(pool.submit_job(|| ()).is_err());

        drop(release);
        assert!(panicking.blocking_recv().is_err());
        assert_eq!((last.blocking_recv(), start_receiver.try_recv().ok()), (Ok(7), None));
    }
}
