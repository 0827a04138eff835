# Built by `make image`, around the static binary. It pulls nothing.

# With no shell to run mkdir, this is how to get an empty directory to copy.
FROM scratch AS empty
WORKDIR /empty

FROM scratch
# A new volume takes this directory's owner.
COPY --from=empty --chown=65532:65532 /empty /var/lib/quire
COPY bin/linux/quire /usr/local/bin/quire
USER 65532:65532
# The server and `quire health` both read QUIRE_HTTP, so one check suits every role.
ENV QUIRE_DATA=/var/lib/quire QUIRE_HTTP=127.0.0.1:7680
HEALTHCHECK --interval=5s --timeout=6s --start-period=1m CMD ["quire", "health"]
ENTRYPOINT ["quire"]
CMD ["serve"]
