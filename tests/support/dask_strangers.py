"""Clients that lack a scheduler's credentials. As a program it takes the scheduler's file."""

import json
import ssl
import sys
from pathlib import Path

from distributed import Client, Security


class WithoutCertificate(Security):
    """It speaks TLS and trusts any server, so that only the scheduler can turn it away."""

    def get_connection_args(self, role):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return {"ssl_context": context, "require_encryption": False}


def admitted(scheduler_file):
    """The kinds of client that the scheduler lets in."""
    place = json.loads(Path(scheduler_file).read_text())["address"].partition("://")[2]
    found = []
    for scheme, security in ("tcp", Security()), ("tls", WithoutCertificate()):
        try:
            with Client(f"{scheme}://{place}", security=security, timeout=1, set_as_default=False):
                found.append(scheme)
        except OSError:
            pass
        except ValueError as error:  # A scheduler without TLS spoke before the client could.
            if "cannot convert to SSL" not in str(error):
                raise
    return found


if __name__ == "__main__":
    print(admitted(sys.argv[1]))
