"""The instruments in `perf`, and the fake engine that other tests rest on."""
