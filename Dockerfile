FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system asofdb && install --directory --owner asofdb --mode 0700 /data
COPY --from=build /source/target/release/asofdb /usr/local/bin/
USER asofdb
# A container's ports are beyond loopback, so it needs a certificate, or else ASOFDB_ALLOW_UNENCRYPTED=true.
ENV ASOFDB_DATA=/data ASOFDB_LISTEN=0.0.0.0:32010 ASOFDB_HTTP=0.0.0.0:32011 ASOFDB_PG=0.0.0.0:32013
VOLUME /data
EXPOSE 32010 32011 32013
ENTRYPOINT ["asofdb"]
CMD ["serve"]
