//! A limit on the processor time that a thread spends on one request's grammar.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use sgr_grammar::Deadline;

/// Shorter work is reported as taking no time, which saves reading the thread's clock.
const MIN_MEASURED_TIME: Duration = Duration::from_micros(50);
/// How long a reading of the thread's clock, which takes a system call, is extrapolated from.
const MAX_READING_AGE: Duration = Duration::from_micros(200);

thread_local! {
    /// The wall clock and the thread's clock at one moment.
    static LAST_READING: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// It counts the time of the thread that created it, so a busy machine does not make a grammar time out.
pub struct CpuDeadline {
    wall_start: Instant,
    thread_start: Duration,
    timeout: Duration,
}

impl CpuDeadline {
    pub fn from_timeout(timeout: Duration) -> Self {
        let wall_start = Instant::now();
        Self { wall_start, thread_start: estimate_thread_time(wall_start), timeout }
    }

    /// The thread's processor time since this was created.
    pub(crate) fn measure_elapsed_time(&self) -> Duration {
        if self.wall_start.elapsed() < MIN_MEASURED_TIME {
            return Duration::ZERO;
        }
        read_thread_time().saturating_sub(self.thread_start)
    }
}

impl Deadline for CpuDeadline {
    /// The wall clock is checked first, because it is cheap to read.
    fn is_exceeded(&self) -> bool {
        self.wall_start.elapsed() >= self.timeout
            && read_thread_time() + MAX_READING_AGE >= self.thread_start + self.timeout
    }
}

/// At most [`MAX_READING_AGE`] too high.
fn estimate_thread_time(now: Instant) -> Duration {
    let recent_reading = LAST_READING.get().filter(|&(wall_time, _)| now - wall_time < MAX_READING_AGE);
    let (wall_time, thread_time) = recent_reading.unwrap_or_else(|| (now, read_thread_time()));
    LAST_READING.set(Some((wall_time, thread_time)));
    thread_time + (now - wall_time)
}

fn read_thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
