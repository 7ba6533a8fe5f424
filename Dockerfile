# NOT RUN: this file has never been built. The script that it calls and the package that it installs are tested.
#
#   docker build -t sluice .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v sluice-models:/models sluice serve MODEL --host 0.0.0.0

FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS build
ARG SLUICE_CUDA_ARCHITECTURES=90a
COPY . /sluice
RUN /sluice/scripts/package

# The container runtime brings the driver, which is all of CUDA that one GPU needs. Several need NCCL too.
FROM ubuntu:24.04
COPY --from=build /sluice/build/packages/*.deb /tmp/
COPY --from=build /usr/lib/*-linux-gnu/libnccl.so.2 /usr/lib/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb openmpi-bin libzmq5 ffmpeg \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/*
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["sluice"]
