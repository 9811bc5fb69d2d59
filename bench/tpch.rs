//! Writes one TPC-H table at scale 1 to standard output, for the benchmarks.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use tpchgen::generators::*;

fn print(rows: impl Iterator<Item = impl Display>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for row in rows {
        writeln!(out, "{row}")?;
    }
    out.flush()
}

fn main() -> io::Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("lineitem") => print(LineItemGenerator::new(1.0, 1, 1).iter()),
        Some("orders") => print(OrderGenerator::new(1.0, 1, 1).iter()),
        Some("customer") => print(CustomerGenerator::new(1.0, 1, 1).iter()),
        Some("part") => print(PartGenerator::new(1.0, 1, 1).iter()),
        Some("partsupp") => print(PartSuppGenerator::new(1.0, 1, 1).iter()),
        Some("supplier") => print(SupplierGenerator::new(1.0, 1, 1).iter()),
        _ => Err(io::Error::other("name a table: lineitem, orders, customer, part, partsupp or supplier")),
    }
}
