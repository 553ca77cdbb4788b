name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    # This image has Rust, a C++ compiler, Python, Helm and Chromium.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room for libtorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/lastword/build
            ~/.cargo/registry
          key: ${{ runner.os }}-${{ hashFiles('Cargo.lock') }}
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - name: Install what the tests run against
        run: |
          rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
          sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends nginx-light prometheus redis-server
      - run: ./dev test
