//! The pool, with real workers and a real etcd.

mod access;
mod etcd_setups;
mod faults;
mod formats;
mod full_etcd;
mod parts;
mod scaling;
mod slow_links;
mod steps;
mod streams;
mod tables;
mod transfers;
