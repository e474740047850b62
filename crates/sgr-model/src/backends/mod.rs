//! The implementations of [`crate::model::ops::Ops`], and the devices that they run on.

pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod gpu;
pub(crate) mod reference;
