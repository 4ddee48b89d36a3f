"""Keys, X.509 certificates and message signatures, all on P-256, which every TLS library supports."""

import hashlib
import ipaddress
from collections.abc import Sequence
from datetime import datetime, timezone

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_coordinator.errors import ProtocolError

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = CertificatePublicKeyTypes

# A cell without a clock battery starts in 1970, and must still connect.
_NOT_VALID_BEFORE = datetime(1969, 1, 1, tzinfo=timezone.utc)
# Domain separation: a signed message can never be valid as a signed certificate.
_SIGNATURE_CONTEXT = b"cefhri notice\0"
_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA256())
# A signature is ECDSA's r and s, each as a big-endian integer of this size.
_SCALAR_BYTES = 32
SIGNATURE_BYTES = 2 * _SCALAR_BYTES


def generate_key() -> PrivateKey:
    """Generate a private key on P-256."""
    return ec.generate_private_key(ec.SECP256R1())


def load_key(pem: bytes) -> PrivateKey:
    """Parse the private key in `pem`. Raise ValueError unless it holds an elliptic-curve key."""
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, PrivateKey):
        raise ValueError(f"Expected an elliptic-curve key, not {type(key).__name__}.")
    return key


def encode_pem(*items: PrivateKey | x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    """Concatenate the PEM encodings of `items`. Private keys are not encrypted."""
    encoding = serialization.Encoding.PEM
    blocks = []
    for item in items:
        if isinstance(item, PrivateKey):
            key_format = serialization.PrivateFormat.PKCS8
            blocks.append(item.private_bytes(encoding, key_format, serialization.NoEncryption()))
        else:
            blocks.append(item.public_bytes(encoding))
    return b"".join(blocks)


def compute_fingerprint(key: PublicKey) -> str:
    """Return the first 32 hex digits of the SHA-256 of the DER encoding of `key`."""
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()[:32]


def build_subject(plant: str, common_name: str, member_name: str | None = None) -> x509.Name:
    """Build a distinguished name with O=`plant`, CN=`common_name` and, if given, OU=`member_name`."""
    attributes = {
        NameOID.ORGANIZATION_NAME: plant,
        NameOID.ORGANIZATIONAL_UNIT_NAME: member_name,
        NameOID.COMMON_NAME: common_name,
    }
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in attributes.items() if value])


def get_subject_attribute(subject: x509.Name, oid: x509.ObjectIdentifier) -> str:
    """Return the first attribute of type `oid` in `subject`, or an empty string if there is none."""
    attributes = subject.get_attributes_for_oid(oid)
    return str(attributes[0].value) if attributes else ""


def get_expiry(certificate: x509.Certificate) -> int:
    """Return when `certificate` expires, as Unix time."""
    return int(certificate.not_valid_after_utc.timestamp())


def create_signing_request(key: PrivateKey, plant: str, member_name: str) -> x509.CertificateSigningRequest:
    """Create a certificate signing request for `key`, with `member_name` as its common name."""
    return x509.CertificateSigningRequestBuilder(build_subject(plant, member_name)).sign(key, hashes.SHA256())


def issue_certificate(
    subject: x509.Name,
    public_key: PublicKey,
    expiry_s: float,
    signing_key: PrivateKey,
    issuer: x509.Name | None = None,
    hosts: Sequence[str] = (),
) -> x509.Certificate:
    """Issue a certificate for `public_key` that is valid until Unix time `expiry_s`.

    Without `issuer`, it is a root certificate. With `hosts`, it is a server certificate for those names and
    addresses. Otherwise it is a client certificate, which cannot be used as either.
    """
    is_root = issuer is None
    builder = x509.CertificateBuilder(
        issuer_name=issuer or subject,
        subject_name=subject,
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_NOT_VALID_BEFORE,
        not_valid_after=datetime.fromtimestamp(expiry_s, timezone.utc),
    )
    authority_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    builder = (
        builder.add_extension(x509.BasicConstraints(is_root, 0 if is_root else None), critical=True)
        .add_extension(_build_key_usage(can_sign_certificates=is_root), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(authority_key_id, critical=False)
    )
    if not is_root:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    if hosts:
        alternative_names = x509.SubjectAlternativeName(map(_build_alternative_name, hosts))
        builder = builder.add_extension(alternative_names, critical=False)
    return builder.sign(signing_key, hashes.SHA256())


def sign_message(key: PrivateKey, payload: bytes) -> bytes:
    """Return a signature of `SIGNATURE_BYTES` bytes, followed by `payload`."""
    r, s = utils.decode_dss_signature(key.sign(_SIGNATURE_CONTEXT + payload, _SIGNATURE_ALGORITHM))
    return r.to_bytes(_SCALAR_BYTES, "big") + s.to_bytes(_SCALAR_BYTES, "big") + payload


def verify_message(ca_certificate: x509.Certificate, signed_message: bytes) -> bytes:
    """Verify the output of `sign_message`, and return its payload.

    Raises:
        ProtocolError: If it was not signed with the key of `ca_certificate`.
    """
    r = int.from_bytes(signed_message[:_SCALAR_BYTES], "big")
    s = int.from_bytes(signed_message[_SCALAR_BYTES:SIGNATURE_BYTES], "big")
    payload = signed_message[SIGNATURE_BYTES:]
    public_key = ca_certificate.public_key()
    assert isinstance(public_key, ec.EllipticCurvePublicKey)
    try:
        signature = utils.encode_dss_signature(r, s)
        public_key.verify(signature, _SIGNATURE_CONTEXT + payload, _SIGNATURE_ALGORITHM)
    except InvalidSignature as error:
        raise ProtocolError(
            "The message does not have this plant's signature.",
            hint="If the plant was set up again, enrol this cell again.",
        ) from error
    return payload


def _build_key_usage(*, can_sign_certificates: bool) -> x509.KeyUsage:
    """Build a key usage extension that allows digital signatures and, optionally, signing certificates."""
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=can_sign_certificates,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _build_alternative_name(host: str) -> x509.GeneralName:
    """Build the subject alternative name for `host`, which is an IP address or a DNS name."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.rstrip("."))
