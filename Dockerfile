# One image for every service, on a CPU or an NVIDIA GPU.
FROM python:3.11-slim

# Triton compiles a small launcher the first time that it meets a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

# torch is most of the image, so it has a layer of its own. PyTorch's index for CPUs or for ROCm gives those builds.
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
RUN pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--extra-index-url $TORCH_INDEX_URL} torch

COPY pyproject.toml README.md ./
COPY kernels kernels
COPY kv_store kv_store
COPY model_worker model_worker
COPY parser_service parser_service
COPY protos protos
COPY services services
# NIXL moves KV blocks between workers. An empty EXTRAS leaves it out.
ARG EXTRAS=[nixl]
RUN pip install --constraint constraints.txt ".$EXTRAS"
COPY deploy/write-secrets /usr/local/bin/

# A new volume takes its owner from the folder that it covers.
RUN groupadd --gid 10001 farspan \
    && useradd --uid 10001 --gid 10001 --create-home farspan \
    && install -d -o farspan -g farspan -m 700 /cache /run/farspan
USER 10001:10001
WORKDIR /home/farspan
ENV HF_HOME=/cache/huggingface FARSPAN_CACHE_DIR=/cache/farspan TRITON_CACHE_DIR=/cache/triton
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000 50051
ENTRYPOINT ["farspan"]
CMD ["serve", "--host=0.0.0.0"]
