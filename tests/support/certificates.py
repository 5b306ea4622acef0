"""A CA and a server certificate without key identifiers, as older EKS and GKE clusters have."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def write_certificates(directory, *addresses):
    """Writes ca.crt, server.crt and server.key."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(each)) for each in addresses])
    for subject, owner, extension in (
        ("ca", ca_key, x509.BasicConstraints(True, None)),
        ("server", key, names),
    ):
        certificate = x509.CertificateBuilder(
            _name("ca"), _name(subject), owner.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = certificate.add_extension(extension, critical=subject == "ca").sign(ca_key, hashes.SHA256())
        (directory / f"{subject}.crt").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (directory / "server.key").write_bytes(key.private_bytes(*encoding, serialization.NoEncryption()))
