# The same image as `cargo xtask dist --native` makes, for pipelines that build from a Dockerfile.
# From the top of the checkout: docker build --file deploy/Dockerfile --tag localhost/byway:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist --native \
 && mkdir /out \
 && tar --extract --strip-components=1 --directory /out --file target/dist/byway-*-linux.tar.gz

FROM scratch
COPY --from=build /out/byway /usr/bin/
COPY --from=build /out/LICENSE-* /usr/share/doc/byway/
ENV PATH=/usr/bin
ENTRYPOINT ["byway"]
