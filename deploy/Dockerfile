# From the repository's root: docker build -f deploy/Dockerfile -t shoal:0.1.0 .

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates git make python3-pip
# The exchange kernels use NCCL's device API, so they run with the version that they were built on.
RUN python3 -m pip install --no-deps --target /opt/wheels nvidia-nccl-cu13==2.28.9
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache \
    make install PREFIX=/opt/shoal CUDA=1 \
      CMAKE_FLAGS='-DSHOAL_TESTS=OFF -DNCCL_INCLUDE_DIR=/opt/wheels/nvidia/nccl/include'

# The container runtime brings the GPU driver, and nothing else of CUDA is needed.
FROM ubuntu:24.04
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers librdmacm1t64 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/wheels/nvidia/nccl/lib/libnccl.so.2 /usr/local/lib/
COPY --from=build /opt/shoal /opt/shoal
RUN ldconfig
ENV PATH=/opt/shoal/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 30000
ENTRYPOINT ["shoal"]
CMD ["--help"]
