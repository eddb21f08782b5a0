# The same image as the archive that `cargo xtask dist` makes without Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist --native

FROM scratch
COPY --from=build /src/target/dist/staging/*/image/ /
ENV PATH=/usr/bin
ENTRYPOINT ["viptrace"]
