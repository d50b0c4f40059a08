"""Throwaway TLS credentials, without which anyone who reaches a Dask port can run code there."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from ...functors.files.commit import explained


def make_credentials() -> Path:
    """Make a private folder in the current one, for Dask's variable ``DASK_CONFIG``.

    A scheduler, worker or client that has this variable talks only to the others that have it.
    """
    from distributed.security import Security

    keys = Security.temporary()
    with explained(Path.cwd()):
        folder = Path(tempfile.mkdtemp(prefix="dask-", dir=Path.cwd()))  # For its owner alone.
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        role = {"key": str(key), "cert": str(certificate)}
        tls = {"ca-file": str(certificate), "scheduler": role, "worker": role, "client": role}
        # Dask would serve its status pages to anyone.
        no_pages: dict[str, object] = {"http": {"routes": []}}
        settings = {
            "comm": {"require-encryption": True, "default-scheme": "tls", "tls": tls},
            "scheduler": no_pages,
            "worker": no_pages,
        }
        contents = {
            key: keys.tls_client_key,
            certificate: keys.tls_client_cert,
            folder / "dask.json": json.dumps({"distributed": settings}, ensure_ascii=False),
        }
        for path, text in contents.items():
            path.touch(0o600)
            path.write_text(text, "utf-8")
    return folder
