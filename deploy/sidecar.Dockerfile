# docker build -f deploy/sidecar.Dockerfile -t modelshelf:0.1.0 .
ARG PYTHON_IMAGE=python:3.11-slim

FROM $PYTHON_IMAGE AS build
# gcs, azure or both. S3, the Hub and web addresses need none.
ARG EXTRAS=
COPY . /source
RUN python -m venv /opt/modelshelf \
 && /opt/modelshelf/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}" \
 && /opt/modelshelf/bin/pip uninstall --yes pip setuptools

FROM $PYTHON_IMAGE
COPY --from=build /opt/modelshelf /opt/modelshelf
# A named volume takes its owner from here. Nothing else is written to.
RUN install -d -o 65532 -g 65532 /var/cache/modelshelf
ENV PATH=/opt/modelshelf/bin:$PATH MODELSHELF_CACHE_DIR=/var/cache/modelshelf
USER 65532:65532
ENTRYPOINT ["modelshelf"]
CMD ["serve"]
