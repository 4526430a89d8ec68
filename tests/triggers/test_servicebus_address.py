"""A Service Bus setting is checked before anything connects."""

import subprocess
import sys

import pytest

from tests.support.standin import StubCredential
from triggers.errors import ConfigurationError
from triggers.servicebus import ServiceBusAddress, Timing

KEY = "c2VjcmV0+/=="
GOOD = f"Endpoint=sb://bus.invalid/;SharedAccessKeyName=root;SharedAccessKey={KEY}"


@pytest.mark.parametrize(
    "spelling",
    [
        GOOD + ";",
        GOOD + ";;\n",
        GOOD + ";EntityPath=Topic",
        f" sharedaccesskey = {KEY} ; ENDPOINT = SB://Bus.Invalid ; sharedAccessKeyName=root",
        GOOD.replace("sb://", "https://"),
    ],
)
def test_every_spelling_of_a_connection_string_reads_the_same(spelling):
    address = ServiceBusAddress(spelling, "topic")
    assert (address.host, address.connection_string) == ("bus.invalid", GOOD)


@pytest.mark.parametrize(
    ("endpoint", "cause"),
    [
        (f"SharedAccessKeyName=root;SharedAccessKey={KEY}", "no Endpoint"),
        (f"Endpoint=sb://bus.invalid/;SharedAccessKey={KEY}", "no SharedAccessKeyName"),
        (GOOD.replace(KEY, ""), r"no SharedAccessKey\."),
        (GOOD.replace("/;", "/ ", 1), "an Endpoint that is not like"),
        (GOOD + ";c2VjcmV0", "not Name=value"),
        (GOOD + ";SharedAccessSignature=SharedAccessSignature sr=a&sig=b", "both"),
        (GOOD + ";EntityPath=orders", "'orders'.*WAKEQ_TOPIC"),
        (f"DefaultEndpointsProtocol=https;AccountName=a;AccountKey={KEY}", "WAKEQ_STORAGE"),
        ("UseDevelopmentStorage=true", "WAKEQ_STORAGE"),
        ("bus.invalid", "credential="),
    ],
)
def test_a_bad_endpoint_is_refused_with_its_cause_and_without_its_key(endpoint, cause):
    with pytest.raises(ConfigurationError, match=cause) as refusal:
        ServiceBusAddress(endpoint, "topic")
    assert "c2VjcmV0" not in str(refusal.value)


@pytest.mark.parametrize("name", ["", "a/b", "-a", "x" * 51, "wakeq-" + "0" * 32])
def test_an_illegal_or_reserved_subscription_name_is_refused(name):
    with pytest.raises(ConfigurationError, match="name"):
        ServiceBusAddress(GOOD, "topic", subscription=name)


def test_a_credential_must_give_tokens():
    with pytest.raises(ConfigurationError, match="token credential"):
        ServiceBusAddress("bus.invalid", "topic", "a key")


def test_a_key_wins_over_a_credential_that_is_meant_for_storage():
    assert ServiceBusAddress(GOOD, "topic", StubCredential()).connection_string == GOOD


def test_repr_shows_the_host_and_no_key():
    shown = repr(ServiceBusAddress(GOOD, "topic"))
    assert "bus.invalid" in shown
    assert KEY not in shown


def test_the_sdk_is_imported_only_on_connecting_which_needs_no_loop():
    program = (
        "import sys; from triggers.servicebus import ServiceBusAddress\n"
        f"address = ServiceBusAddress({GOOD!r}, 'topic')\n"
        "print('azure.servicebus' in sys.modules)\n"
        "address.connect()\n"
        "print('azure.servicebus' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"False", b"True"]


def test_the_defaults_notice_a_dead_link_within_90_seconds():
    timing = Timing()
    longest_receive, longest_proof = timing.quiet + timing.request, timing.request
    assert longest_receive + longest_proof < 90
