"""Loads the TLS files."""

from __future__ import annotations

import ssl

from yatta._server.config import ServeConfig, ServeError


def load_tls(config: ServeConfig) -> ssl.SSLContext | None:
    """The server's TLS context, with Python's defaults, or None if it serves plain HTTP."""
    if config.ssl_cert_reqs and config.ssl_ca_certs is None:
        raise ServeError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    if config.ssl_certfile is None:
        if config.ssl_keyfile or config.ssl_ca_certs:
            raise ServeError("TLS needs --ssl-certfile too.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    try:
        # With no password at all, OpenSSL would ask for one on the terminal.
        password = config.ssl_keyfile_password or ""
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password)
        if config.ssl_ca_certs is not None:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        files = filter(None, (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs))
        raise ServeError(
            f"Cannot load the TLS files {', '.join(map(repr, files))}: {error}. They must be in "
            "PEM format, with a key that matches, and --ssl-keyfile-password if it is encrypted."
        ) from None
    return context
