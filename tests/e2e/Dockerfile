# Everything that the end-to-end tests run beside phasetune. ./context gathers what is copied here.
ARG BASE=python:3.11-slim
FROM ${BASE}
RUN python -m venv --without-pip /opt/vllm
COPY packages /opt/vllm/lib/python3.11/site-packages
COPY files /opt/e2e
ENV PATH=/opt/e2e:/opt/vllm/bin:$PATH HOME=/tmp USER=e2e
USER 65532:65532
