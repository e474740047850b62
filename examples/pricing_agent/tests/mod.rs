mod agent;
mod mock;
mod policy;
mod schemas;
