"""Enrolment, renewal and revocation, and their effect on a coordinator and its clients."""

import time

import pytest
from cryptography import x509

from cefhri.federation.credentials import ClientCredentials, initialize_plant
from fl_coordinator.errors import CredentialsError
from fl_coordinator.pki import certificates
from fl_coordinator.pki.authority import CERTIFICATE_LIFETIME_S, RENEWAL_AGE_S, CertificateAuthority
from fl_coordinator.protocol.interfaces import Message
from fl_coordinator.protocol.messages import ServerMessage
from fl_coordinator.server.coordinator import RENEWAL_INTERVAL_S


def create_request_pem(name):
    """Return a certificate signing request for `name`, with a new key."""
    request = certificates.create_signing_request(certificates.generate_key(), "plant", name)
    return certificates.encode_pem(request)


def test_neither_a_name_nor_a_revoked_key_is_enrolled_twice(plant):
    authority = plant.authority
    first_request = create_request_pem("press")
    second_request = create_request_pem("press")
    assert authority.sign_request(first_request) == authority.sign_request(first_request)
    with pytest.raises(CredentialsError, match="enrolled already"):
        authority.sign_request(second_request)
    member = authority.sign_request(second_request, replace=True)
    with pytest.raises(CredentialsError, match="was revoked"):
        authority.sign_request(first_request, replace=True)
    assert authority.get_members() == {"press": member}


@pytest.mark.parametrize("name", ["#", "a/b", "press\nuser coordinator", "press\n"])
def test_name_that_would_widen_the_acl_is_rejected(plant, name):
    with pytest.raises(CredentialsError, match="must start with a letter"):
        plant.authority.sign_request(create_request_pem(name))


def test_keys_are_inaccessible_to_other_users(mqtt_plant, config):
    mqtt_plant.add_client("press")
    for path in (
        config.coordinator_directory,
        config.authority_path,
        ClientCredentials(config, "press").path,
    ):
        assert not path.stat().st_mode & 0o077


def test_certificate_is_renewed_long_before_it_expires_and_the_new_one_connects(mqtt_plant, config):
    mqtt_plant.add_client("press", clip_count=1)
    mqtt_plant.run_for(5)
    first_certificate = ClientCredentials(config, "press").certificate
    mqtt_plant.epoch += RENEWAL_AGE_S + 60
    mqtt_plant.bus.now_s += RENEWAL_INTERVAL_S
    mqtt_plant.wait_until(lambda: ClientCredentials(config, "press").certificate != first_certificate)
    renewed_credentials = ClientCredentials(config, "press")
    assert renewed_credentials.certificate.public_key() == first_certificate.public_key()
    assert renewed_credentials.expiry_s > time.time() + CERTIFICATE_LIFETIME_S["cell"] + RENEWAL_AGE_S
    mqtt_plant.start_client("press")
    mqtt_plant.received_messages.clear()
    mqtt_plant.wait_until(lambda: any(receiver == "press" for receiver, _ in mqtt_plant.received_messages))


def test_coordinator_ignores_a_revoked_client_even_if_the_broker_does_not(plant):
    plant.add_client("revoked")
    plant.authority.revoke_member("revoked")
    assert plant.run_for() == []
    assert plant.bus.received_bytes["revoked"] < 100


def test_run_that_used_a_revoked_clients_update_restarts_without_it(plant):
    plant.add_client("revoked", delta=9)
    plant.add_client("press")
    plant.wait_for_phase("train")
    plant.authority.revoke_member("revoked")
    assert plant.run_for() == ["failed", "promoted"]
    assert plant.served_weight == 1


def test_client_installs_no_version_that_its_plant_has_not_signed(plant, tmp_path, config):
    trainer = plant.add_client("press")
    plant.run_training()
    installed_tag = trainer.installed_tag
    instance_id = plant.status.clients["press"].status.instance_id
    rollback = ServerMessage(instance_id=instance_id, is_forced=True).encode()
    other_authority = initialize_plant(config.with_overrides(data_dir=tmp_path / "other"), [])
    other_message = plant.authority.sign_message(ServerMessage(instance_id=instance_id).encode())
    tampered_message = other_message[: certificates.SIGNATURE_BYTES] + rollback

    def deliver_payload(payload):
        trainer.client.handle_message(Message("down/press/notice", payload), plant.bus.now_s)

    for payload in (rollback, other_authority.sign_message(rollback), tampered_message, b""):
        deliver_payload(payload)
        assert trainer.installed_tag == installed_tag
        assert "signature" in trainer.client.error_message
    deliver_payload(plant.authority.sign_message(rollback))
    assert trainer.installed_tag != installed_tag


def test_an_unset_clock_issues_no_expired_certificate(plant, tmp_path, monkeypatch):
    member = plant.authority.sign_request(create_request_pem("press"))
    monkeypatch.setattr(time, "time", lambda: 60.0)
    for hosts in ((), ["127.0.0.1"]):
        certificate = x509.load_pem_x509_certificate(plant.authority.issue_credentials(hosts))
        assert certificates.get_expiry(certificate) >= member.expiry_s
    with pytest.raises(CredentialsError, match="clock is in 1970"):
        plant.authority.sign_request(create_request_pem("lathe"))
    with pytest.raises(CredentialsError, match="clock is in 1970"):
        CertificateAuthority(tmp_path / "new" / "authority.db", "plant", create=True)
