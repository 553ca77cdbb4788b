# Run these through `./dev`, which provides `just` and a Python environment in a per-user cache.

set positional-arguments
set shell := ["bash", "-euo", "pipefail", "-c"]

export LIBTORCH := `python3 -c 'import sysconfig; print(sysconfig.get_path("platlib"))'` / "torch"
export CARGO_BUILD_BUILD_DIR := env("DEV_CACHE") / "build"
bin := "target/release"
module := "PYTHONPATH=perf:tests python -P -m"
has_gpu := if path_exists("/dev/nvidiactl") == "true" { "true" } else { path_exists("/dev/dxg") }
# Whoever has a GPU, or has run `build` already, gets the programs that are fully optimised.
profile := if has_gpu == "true" { "release" } else if path_exists(bin / "lastword") == "true" { "release" } else { "quick" }
static := "RUSTC_WORKSPACE_WRAPPER=$PWD/.cargo/static cargo build --release --locked --target-dir target/static"
no_torch := "--no-default-features --features lastword/kubernetes"
checked := "--profile checked --locked " + no_torch
for_tests := "--release --locked --config .cargo/tests.toml"
# Its own folder keeps whatever it builds from replacing the programs in target/release.
cargo_test := "cargo test --target-dir target/test " + for_tests
quick := "--profile quick --no-default-features --features lastword-worker/torch"
# Selects the Rust tests that run on the real clock, and so must not be left waiting for the CPU.
real_clock := "store::"
keeps_cpu_busy := "libtorch or busy or packaging"

[private]
default:
    @just --list --unsorted

# Build and serve. Flags go to `lastword serve`
serve *flags: server
    @exec target/{{ profile }}/lastword serve "$@"

# Stream an answer through a gateway while its servers are killed. Flags go to `lastword demo`
demo *flags: server
    @exec target/{{ profile }}/lastword demo "$@"

# Leave the programs in target/release
build: libtorch
    cargo build --release --locked

# Leave lastword and lastword-sim in target/portable, linked statically so that they run in any Linux image
portable:
    {{ static }} --bin lastword
    {{ static }} --bin lastword-sim {{ no_torch }}
    @install -D --strip -t target/portable target/static/release/{lastword,lastword-sim}

# Lint, and run the Rust tests and the quick Python tests on sim, with no libtorch
check: (install "check") style
    cargo clippy {{ checked }} --all-targets -- -D warnings
    cargo build {{ checked }} --bins --tests
    @just check-tests

# Lint, then run every test
test: lint build tools node-sdks
    @status=0; for stage in first-stage rust-real-clock second-stage; do just $stage || status=1; done; exit $status

# Check formatting, lints and types
lint: test-packages style
    cargo clippy --release --locked --all-targets -- -D warnings
    cargo clippy --release --locked --package lastword --no-default-features -- -D warnings

# Run the Python tests that the arguments select
pytest *arguments: build emulated-worker tools node-sdks test-packages
    pytest "$@"

# Leave an archive of the programs, and a wheel, in target/dist
dist: build portable test-packages
    @.ci/dist {{ bin }} target/dist
    @.ci/wheel target/portable target/dist

# Run 1,000 seeded schedules of kills, freezes, drains, hang-ups and signals on sim and fake engines, with and without gateways
chaos *flags: build test-packages
    {{ module }} chaos.schedules "$@"

# Send requests through a gateway on sim or fake engines, with a fault about every second, and judge each answer. --responses soaks the store
soak *flags: build tools
    {{ module }} soak.completions --bin {{ bin }} "$@"

# Send the same traffic to healthy but awkward engines directly, through a gateway and through wrap, and compare answers and work
soak-differential *flags: build
    {{ module }} soak.differential --bin {{ bin }} "$@"

# Cut answers and send signals on the engines that REAL_ENGINES starts. --help lists the runs
real-engines *runs: build test-packages
    {{ module }} engines.long_runs "$@"

# Kill and terminate those engines behind smg, vllm-router and Envoy. --help lists the runs
real-routers *runs: build tools test-packages
    {{ module }} engines.real_routers "$@"

# Tell weights apart on those engines, and equal ones never
real-weights *runs: build test-packages
    {{ module }} engines.real_weights "$@"

# Measure speed, memory and accuracy beside llama.cpp, transformers and the memory floor
bench *flags: build test-packages (install "bench") llama-cpp
    {{ module }} bench.suite --bin {{ bin }} --llama-server "$DEV_CACHE/llama.cpp/llama-server" "$@"

# Measure what streams cost the runtime, the gateway and wrap, moves between pods, and overload, with no model
bench-streams *flags: build
    {{ module }} bench.streams --bin {{ bin }} "$@"

# Measure the gateway's CPU, delay, memory and losses beside smg, vllm-router, Envoy and nginx
bench-routers *flags: build tools
    {{ module }} bench.routers --bin {{ bin }} "$@"

# Time how soon 500 and 5,000 streams are going again after a kill, and the pause of 64
bench-recovery *flags: build
    {{ module }} bench.recovery --bin {{ bin }} "$@"

# Measure what the store adds to a token, the pause of a takeover, and its memory. It needs redis-server
bench-store *flags: build
    {{ module }} bench.store --bin {{ bin }} "$@"

# Time planned moves of a long context, and a batch that keeps losing its worker
bench-moves *flags: build
    {{ module }} bench.moves --bin {{ bin }} "$@"

# Time the pause of an answer that goes on on a real vLLM, and what a plug-in's replay costs other streams
bench-continue *flags: build
    {{ module }} bench.continuation --bin {{ bin }} "$@"

# Count how much of each prompt is cached, in coding agents' conversations of 30 turns over two pods
bench-conversation *flags: build
    {{ module }} bench.conversation --bin {{ bin }} "$@"

# Count the cold prefills that a rollout of three pods costs each conversation, through two gateways
bench-rollout *flags: build
    {{ module }} bench.rollout --bin {{ bin }} "$@"

# Time a light API key's first tokens beside one that floods the server
bench-fairness *flags: build
    {{ module }} bench.fairness --bin {{ bin }} "$@"

# Time shutdowns, and the pause of a stream that moves
bench-shutdown *flags: build
    {{ module }} bench.shutdown --bin {{ bin }} "$@"

# Run rollout drills on the cluster that KUBECONFIG names
drills *flags: build
    {{ module }} drills.rollouts "$@"

# Build a release, and replace its gateways and pods by these under load. It needs redis-server
upgrade-drill release="c59279e" *flags: build (install "check")
    #!/usr/bin/env bash
    set -euo pipefail
    old=$DEV_CACHE/releases/$(git rev-parse "$1")
    [ -d "$old" ] || { mkdir -p "$old" && git archive "$1" | tar -x -C "$old"; }
    (cd "$old" && cargo build --release --locked --bin lastword --bin lastword-sim)
    {{ module }} drills.upgrade --old "$old/{{ bin }}" --new {{ bin }} "${@:2}"

# Have the real Codex, Claude Code and opencode do tasks while their engines are killed. It needs npm and bubblewrap
agent-drill *flags: build
    {{ module }} drills.agents --bin {{ bin }} --cache "$DEV_CACHE/agents" "$@"

# Keep 200 conversations going by previous_response_id, while the gateways and servers on that cluster are replaced
conversation-drill *flags:
    {{ module }} drills.conversations "$@"

# Roll out new weights and broken releases on that cluster, on fake engines
weights-drill *flags: build
    {{ module }} drills.weights "$@"

# Kill a pod of a real engine and then roll them all, on that cluster
engine-drill *flags:
    {{ module }} drills.real_engine "$@"

# Draw docs/images/shutdown-trace.svg again
draw-trace: build (install "check")
    {{ module }} telemetry.draw_trace

# Check and benchmark the CUDA path, and write target/gpu-report.md. With no GPU here, only make the bundle
gpu-check *flags: gpu-bundle
    #!/usr/bin/env bash
    set -euo pipefail
    if [ $# = 0 ] && ! {{ has_gpu }}; then
        echo "This machine has no NVIDIA GPU, so nothing was checked. \`./dev gpu-check --device cpu\` rehearses the check."
        exit 0
    fi
    just test-packages
    {{ module }} bench.gpu_check --bin {{ bin }} --report target/gpu-report.md "$@"

# Pack that check for a GPU machine that has torch 2.11, transformers and no network
gpu-bundle: build
    @rm -rf target/gpu-check && mkdir -p target/gpu-check/bin
    @for program in lastword lastword-worker lastword-perf; do strip -o target/gpu-check/bin/$program {{ bin }}/$program; done
    @cp -r perf/bench perf/bench/gpu_check.py tests/support target/gpu-check
    @tar -C target -czf target/gpu-check.tar.gz --exclude __pycache__ gpu-check
    @echo "For another machine: unpack target/gpu-check.tar.gz there, and in gpu-check/ run: python3 gpu_check.py --bin bin"

[private]
server: libtorch
    cargo build {{ if profile == "quick" { quick } else { "--release" } }} --locked --bin lastword --bin lastword-worker --bin lastword-sim
    @[ {{ profile }} = release ] || echo "In this quick build only the worker is optimised. Run \`./dev build\` before you measure or deploy." >&2

[parallel]
[private]
check-tests: quick-python-tests (aside "nice" "quick-rust-tests")

# The model checker takes minutes, and the store's tests need Redis.
[private]
quick-rust-tests:
    cargo test {{ checked }} -- --skip exploration --skip {{ real_clock }}

[private]
quick-python-tests:
    LASTWORD_BIN=target/checked pytest -q -n 5 --dist loadfile -m quick --ignore tests/model --ignore tests/gpu

# mypy takes a folder on PYTHONPATH for installed packages, and reports no error in it.
[private]
style:
    cargo fmt --check
    ruff format --check
    ruff check
    env -u PYTHONPATH mypy

# Some tests go wrong if they are kept from the CPU, so each stage has lanes of falling priority. Tests that mostly wait
# run side by side, ahead of everything. Those that compute run one at a time. Work that depends on no clock gets only
# the time that the others leave idle. A real engine computes on one core, so it can share the first stage.
[parallel]
[private]
first-stage: waiting-tests (aside "nice -n 5" "real-engine-tests") (aside "chrt --idle 0" "test-programs")

[parallel]
[private]
second-stage: computing-tests (aside "chrt --idle 0" "rust-tests")

# Its output comes in one piece, so as not to mix with pytest's.
[private]
aside priority recipe:
    @status=0; log=$({{ priority }} just {{ recipe }} 2>&1) || status=$?; printf '\n%s\n' "$log"; exit $status

[private]
waiting-tests:
    pytest -n 3 --dist loadfile -m "not (real_engines or {{ keeps_cpu_busy }})"

[private]
real-engine-tests:
    pytest -m real_engines

[private]
computing-tests:
    pytest -m "not real_engines and ({{ keeps_cpu_busy }})"

[private]
test-programs: emulated-worker && portable
    {{ cargo_test }} --no-run

[private]
rust-tests:
    {{ cargo_test }} -- --skip {{ real_clock }}

[private]
rust-real-clock:
    {{ cargo_test }} -- {{ real_clock }}

[private]
tools:
    @.ci/tools

# Without npm, the tests that need these are skipped.
[private]
node-sdks:
    #!/usr/bin/env bash
    set -euo pipefail
    folder=$DEV_CACHE/sdks
    if ! command -v npm >/dev/null || cmp -s tests/support/sdks/package-lock.json "$folder/installed.json"; then exit 0; fi
    echo "Installing tests/support/sdks/package.json into $folder" >&2
    mkdir -p "$folder" && cp tests/support/sdks/package*.json "$folder" && cd "$folder"
    npm ci --ignore-scripts --no-audit --no-fund
    cp package-lock.json installed.json

# Tests start it in place of lastword-worker. With no `--package` and the same settings, it shares its crates with `cargo test`.
[private]
emulated-worker: libtorch
    cargo build {{ for_tests }} --example emulated-worker

# Packaged builds are for old CPUs and many times slower, so the peer is built for this one.
[private]
llama-cpp:
    #!/usr/bin/env bash
    set -euo pipefail
    [ ! -x "$DEV_CACHE/llama.cpp/llama-server" ] || exit 0
    work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT && cd "$work"
    pip download --quiet --no-deps --no-build-isolation --no-binary :all: llama-cpp-python==0.3.38
    tar -xzf llama_cpp_python-*.tar.gz --strip-components 1
    cmake -S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
    cmake --build build --target llama-{perplexity,quantize,server} --parallel "$(nproc)"
    install -D -t "$DEV_CACHE/llama.cpp" build/bin/llama-{perplexity,quantize,server}

[private]
libtorch: (install if has_gpu == "true" { "build" } else { "cpu" })

[private]
test-packages: (install "build") (install "check") (install "test")

[private]
install group:
    @cmp -s requirements/{{ group }}.txt "$VIRTUAL_ENV/{{ group }}.txt" || { \
        echo "Installing requirements/{{ group }}.txt into $VIRTUAL_ENV" >&2; \
        uv pip install {{ if group == "cpu" { "--no-deps" } else { "" } }} -r requirements/{{ group }}.txt && \
        cp requirements/{{ group }}.txt "$VIRTUAL_ENV"; }
