# From the repository's root: docker build -f deploy/Dockerfile -t haip .
FROM rust:1.100-trixie AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY assets assets
COPY benches benches
COPY src src
RUN cargo build --release --locked --bin haip && mkdir -m 700 /data

FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /source/target/release/haip /usr/local/bin/haip
COPY --from=build --chown=nonroot:nonroot /data /data
# The operator must still choose where TLS terminates: --tls-cert and --tls-key, or --behind-proxy.
ENV HAIP_LISTEN=0.0.0.0:8080 HAIP_DATA_DIR=/data
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/haip"]
CMD ["serve"]
