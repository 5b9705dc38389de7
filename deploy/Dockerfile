# From the checkout: docker build -f deploy/Dockerfile -t permafrost .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY permafrost permafrost
COPY twisted twisted
RUN python -m venv /opt/permafrost
RUN /opt/permafrost/bin/pip install --quiet --no-cache-dir '.[traces]' bcrypt
# This writes Twisted's plugin cache, which the service could not.
RUN cd / && /opt/permafrost/bin/twistd permafrost --help

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 permafrost && install -d -o permafrost -m 700 /var/lib/permafrost
RUN install -d -o permafrost /var/lib/secrets
COPY --from=build /opt/permafrost /opt/permafrost
COPY --chown=permafrost deploy/permafrost.yaml /etc/permafrost/permafrost.yaml
COPY --chown=permafrost deploy/make_secrets.py deploy/alert_receivers.py /opt/permafrost/
ENV PATH=/opt/permafrost/bin:$PATH PERMAFROST_CONFIG=/etc/permafrost/permafrost.yaml PERMAFROST_HOME=/var/lib/permafrost
USER 10001
VOLUME /var/lib/permafrost
EXPOSE 8787 9787
# With no key, `status` asks only whether the service answers.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["env", "-u", "DEEPSEEK_API_KEY", "permafrost", "status"]
CMD ["twistd", "permafrost"]
