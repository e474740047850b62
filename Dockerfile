# docker build -t sgr-serve --build-arg CUDA_COMPUTE_CAP=90 .
ARG CUDA_VERSION=13.0.0

FROM rust:1.100 AS rust

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates cmake
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
# The compute capability cannot be detected during an image build. 80 runs on Ampere and later.
ARG CUDA_COMPUTE_CAP=80
COPY . /source
RUN cargo install --locked --features cuda --path /source --root /usr/local

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists/* && install --directory --owner ubuntu /models
COPY --from=build /usr/local/bin/sgr-serve /usr/local/bin/
USER ubuntu
ENV HF_HOME=/models
VOLUME /models
EXPOSE 8000
# Inside a container, loopback is unreachable from the host. `docker run -p` decides who can connect.
ENTRYPOINT ["sgr-serve", "--host", "0.0.0.0"]
