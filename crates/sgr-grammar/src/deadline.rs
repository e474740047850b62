//! A limit on the time that one call of a matcher may take.

/// Polled during long work, which fails with [`crate::MatchError::DeadlineExceeded`] once it is exceeded.
pub trait Deadline {
    /// Called every few microseconds of work, so it should be cheap.
    fn is_exceeded(&self) -> bool;
}

/// A deadline that is never exceeded.
#[derive(Clone, Copy, Debug)]
pub struct NoDeadline;

impl Deadline for NoDeadline {
    fn is_exceeded(&self) -> bool {
        false
    }
}
