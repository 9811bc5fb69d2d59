//! The pool, with real workers and a real etcd.

mod faults;
mod scaling;
mod steps;
mod tables;
