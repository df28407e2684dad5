# docker build -f deploy/gateway.Dockerfile -t modelshelf-gateway:0.1.0 .
ARG PYTHON_IMAGE=python:3.11-slim

FROM $PYTHON_IMAGE AS base
# The libraries look for a home and a user's name, which a bare uid lacks.
ENV PATH=/opt/modelshelf/bin:$PATH HOME=/tmp USER=modelshelf

FROM base AS build
# The runtimes. On x86, pip's usual torch brings CUDA, which is several GB.
ARG EXTRAS=onnx,sklearn,xgboost,torch,transformers,sentence-transformers,peft,lightgbm
ARG PIP_EXTRA_INDEX_URL
COPY . /source
RUN python -m venv /opt/modelshelf && pip install --no-cache-dir "/source[gateway,grpc${EXTRAS:+,$EXTRAS}]"

# examples/service.py, for compose.yaml.
FROM build AS example
RUN pip install --no-cache-dir fastapi uvicorn
WORKDIR /source/examples
USER 65533:65533

FROM base
COPY --from=build /opt/modelshelf /opt/modelshelf
# Only a gateway that starts its own sidecar writes here.
RUN install -d -o 65533 -g 65533 /var/cache/modelshelf
ENV MODELSHELF_CACHE_DIR=/var/cache/modelshelf
USER 65533:65533
ENTRYPOINT ["modelshelf"]
CMD ["gateway"]
