"""Whom a connection trusts, as a record that another process can be given."""

import os
import ssl
from functools import cache
from typing import NamedTuple


class Trust(NamedTuple):
    bundle: str = ""  # a file or a folder of CAs
    system: bool = True  # whether the system's CAs, or those of SSL_CERT_FILE, count too
    client_certificate: str = ""  # a file that has its key too
    verify: bool = True


@cache
def context_for(trust: Trust) -> ssl.SSLContext:
    """One for all connections, or each would parse the CAs again. Raises OSError for bad files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It is as lenient as curl and boto are.
    if trust.system:
        context.load_default_certs()
    if os.path.isdir(trust.bundle):
        context.load_verify_locations(capath=trust.bundle)
    elif trust.bundle and not (trust.system and trust.bundle == _system_bundle()):
        context.load_verify_locations(trust.bundle)
    if trust.client_certificate:
        context.load_cert_chain(trust.client_certificate)
    if not trust.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _system_bundle() -> str | None:
    return ssl.get_default_verify_paths().cafile


def name_of(fault: Exception) -> str:
    """OpenSSL's word for it, or else its class. Its text could hold a signed address."""
    return str(getattr(fault, "reason", None) or type(fault).__name__)
