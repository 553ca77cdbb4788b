# The default target serves a model on GPUs or the CPU. `--target gateway` has no libtorch, and runs the gateway and sim.
# In both, `lastword` is linked statically, because the chart copies it into other engines' images.

# Debian or Ubuntu, with a glibc no older than RUST_IMAGE's. CUDA's libraries come with libtorch, and the driver from
# the node.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm

FROM ${RUST_IMAGE} AS torch
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends python3-pip
COPY requirements/build.txt .
RUN python3 -m pip install --no-cache-dir --no-compile --target /tmp/wheels -r build.txt \
    && mkdir -p /opt/libtorch/torch \
    && mv /tmp/wheels/torch/lib /tmp/wheels/torch/include /opt/libtorch/torch \
    && mv /tmp/wheels/nvidia /opt/libtorch \
    && rm -rf /tmp/wheels

FROM ${RUST_IMAGE} AS build-small
WORKDIR /src
COPY . .
RUN --mount=type=cache,id=lastword,target=/cache \
    export CARGO_BUILD_BUILD_DIR=/cache \
    && cargo rustc --release --locked --no-default-features -p lastword-worker --bin lastword-sim -- -C target-feature=+crt-static \
    && cargo rustc --release --locked -p lastword -- -C target-feature=+crt-static

FROM torch AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,id=lastword,target=/cache \
    CARGO_BUILD_BUILD_DIR=/cache LIBTORCH=/opt/libtorch/torch cargo build --release --locked -p lastword-worker

# `--build-context programs=target/portable` packs programs that are already built. `--target programs --output DIR`
# takes them out, as a release does for the wheel.
FROM scratch AS programs
COPY --from=build-small /src/target/release/lastword /src/target/release/lastword-sim /

FROM ${BASE_IMAGE} AS base
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && install -d -o 65532 -g 65532 /cache
# `::` is every address, IPv6 and IPv4.
# /cache takes the hub's downloads and CUDA's compiled kernels. Nothing else is written.
ENV LASTWORD_HOST=:: HOME=/cache HF_HOME=/cache/huggingface
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["lastword"]

FROM base AS gateway
COPY --from=programs /lastword /lastword-sim /usr/local/bin/
CMD ["gateway"]

FROM base AS server
# GKE has no NVIDIA container runtime. It mounts the driver here, where the loader does not look by itself.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
COPY --from=torch /opt/libtorch /opt/libtorch
COPY --from=programs /lastword /usr/local/bin/
COPY --from=build /src/target/release/lastword-worker /src/target/release/lastword-sim /usr/local/bin/
CMD ["serve"]
