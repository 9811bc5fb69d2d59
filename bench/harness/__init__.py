"""What the benchmarks share: hosts, links, data and daemons."""
