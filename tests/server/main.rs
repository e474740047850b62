//! Drives the real binary over HTTP, with a real model and with a tiny one that has random weights.

mod auth;
mod client;
mod constraints;
mod errors;
mod eval;
mod field_report;
mod forced_completion;
mod generation;
mod hub;
mod info_routes;
mod operations;
mod real_model;
mod responses;
mod schemas;
mod startup;
mod stop_conditions;
#[path = "../support/mod.rs"]
mod support;
mod tiny_model;
mod tools;
