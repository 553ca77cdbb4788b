"""Certificates for servers that a test runs."""

import subprocess
from pathlib import Path

from support.needs import tool


def self_signed(path: Path, name: str = "IP:127.0.0.1") -> Path:
    """What `openssl req -x509` makes by default: a CA's certificate that also names a server. Its key is beside it."""
    line = [tool("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    line += ["-subj", "/CN=server", "-addext", f"subjectAltName={name}"]
    subprocess.run([*line, "-keyout", path.with_suffix(".key"), "-out", path], check=True, capture_output=True)
    return path


def expiring_now(path: Path) -> Path:
    """A self-signed certificate whose last valid second is this one."""
    line = [tool("openssl"), "x509", "-signkey", str(path.with_suffix(".key")), "-days", "0"]
    path.write_bytes(subprocess.run([*line, "-in", self_signed(path)], check=True, capture_output=True).stdout)
    return path
