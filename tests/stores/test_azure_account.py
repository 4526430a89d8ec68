"""Reading the Azure storage setting. Nothing here connects."""

import traceback

import pytest

from pubsub.stores.azure import AzureStorage
from triggers.errors import ConfigurationError

KEY = "c2VjcmV0c2VjcmV0c2VjcmV0IQ=="
SAS = "sv=2024-11-04&ss=bq&sp=rwdlacup&sig=c2VjcmV0%2Bc2Vj%3D"
KEYED = f"DefaultEndpointsProtocol=https;AccountName=shop;AccountKey={KEY}"
QUEUES, BLOBS = "https://shop.queue.core.windows.net", "https://shop.blob.core.windows.net"
DEV = "devstoreaccount1"


class Credential:
    def get_token(self, *scopes, **options):
        raise AssertionError("parsing must not fetch a token")


def where(text):
    storage = AzureStorage.parse(text, Credential())
    return storage.account, storage.queue_endpoint, storage.blob_endpoint


@pytest.mark.parametrize(
    "text",
    [
        KEYED,
        f"{KEYED};EndpointSuffix=core.windows.net",
        f'"{KEYED};"\n',
        f" '{KEYED}';\r\n",
        f"accountname = SHOP ;\n accountkey={KEY}",
        f"{KEYED};QueueEndpoint={QUEUES}/;BlobEndpoint={BLOBS}/;TableEndpoint=https://t.example",
        f"QueueEndpoint={QUEUES};SharedAccessSignature={SAS}",
        f"BlobEndpoint={BLOBS};SharedAccessSignature=?{SAS}",
        QUEUES,
        BLOBS,
        f"{QUEUES.upper()}/",
        f"{QUEUES}/?{SAS}",
    ],
)
def test_every_spelling_of_an_account_gives_the_same_name_and_endpoints(text):
    assert where(text) == ("shop", QUEUES, BLOBS)


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("UseDevelopmentStorage=true", "127.0.0.1"),
        ("UseDevelopmentStorage=True;DevelopmentStorageProxyUri=http://azurite", "azurite"),
        (f"AccountName={DEV};AccountKey={KEY};QueueEndpoint=http://azurite:10001/{DEV}", "azurite"),
        (f"AccountKey={KEY};QueueEndpoint=http://my.queue.test:10001/{DEV};", "my.queue.test"),
        (f"http://localhost:10001/{DEV}?{SAS}", "localhost"),
        (f"http://[::1]:10001/{DEV}/?{SAS}", "[::1]"),
    ],
)
def test_an_emulator_is_found_under_any_host_name(text, host):
    assert where(text) == (DEV, f"http://{host}:10001/{DEV}", f"http://{host}:10000/{DEV}")


@pytest.mark.parametrize(
    "text",
    [f"{KEYED};EndpointSuffix=core.chinacloudapi.cn", "https://shop.queue.core.chinacloudapi.cn"],
)
def test_a_sovereign_cloud_keeps_its_suffix(text):
    endpoints = [f"https://shop.{service}.core.chinacloudapi.cn" for service in ("queue", "blob")]
    assert where(text) == ("shop", *endpoints)


def test_blobs_are_not_guessed_at_behind_a_custom_queue_endpoint():
    text = f"{KEYED};QueueEndpoint=https://queues.example"
    assert where(text) == ("shop", "https://queues.example", None)


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        (KEYED, "https://shop.table.core.windows.net"),
        (f"{QUEUES}?{SAS}", "https://shop.table.core.windows.net"),
        (f"{KEYED};TableEndpoint=https://tables.example/", "https://tables.example"),
        ("UseDevelopmentStorage=true", f"http://127.0.0.1:10002/{DEV}"),
        (f"{KEYED};QueueEndpoint=https://queues.example", None),
    ],
)
def test_the_table_endpoint_is_given_or_derived_but_never_guessed(text, endpoint):
    assert AzureStorage.parse(text).table_endpoint == endpoint


@pytest.mark.parametrize(
    "text",
    [f"{QUEUES}?{SAS}", f"{QUEUES}/??{SAS}", f"AccountName=shop;SharedAccessSignature=?{SAS}"],
)
def test_a_sas_loses_its_question_mark_and_wins_over_a_credential(text):
    storage = AzureStorage.parse(text, Credential())
    assert (storage.sas, storage.credential) == (SAS, None)


@pytest.mark.parametrize("text", [KEYED, f"{QUEUES}?{SAS}"])
def test_a_repr_holds_no_secret(text):
    assert "c2Vj" not in repr(AzureStorage.parse(text))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("AccountName=shop", "no AccountKey"),
        (QUEUES, "no credential"),
        (f"AccountKey={KEY}", "no AccountName"),
        ("UseDevelopmentStorage=false", "no AccountName"),
        (KEYED[:-3], "not base64"),
        ("AccountName=shop;AccountKey=", "not base64"),
        (f"AccountName=shop;AcountKey={KEY}", "unknown name in part 2"),
        (KEY, "unknown name in part 1"),
        (f"{KEYED};AccountName=other", "repeats"),
        (f"AccountName=shop,AccountKey={KEY}", "AccountName that is not"),
        (f"AccountName=shop;EndpointSuffix=core.windows.net AccountKey={KEY}", "malformed"),
        (f"{KEYED};QueueEndpoint=shop.queue.core.windows.net", "malformed QueueEndpoint"),
        (f"{KEYED};BlobEndpoint=http://azurite:9/{DEV}", "no QueueEndpoint"),
        (f"Endpoint=sb://shop.example/;SharedAccessKeyName=k;SharedAccessKey={KEY}", "WAKEQ_BUS"),
        (f"https://shop.servicebus.windows.net/?{SAS}", "WAKEQ_BUS"),
        (f"{QUEUES}/orders?{SAS}", "leave out the queue's name"),
        (f"{QUEUES}:port?{SAS}", "malformed URL"),
        (f"{QUEUES}?sv=2024-11-04", "lacks its signature"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(text, problem):
    with pytest.raises(ConfigurationError, match=problem) as caught:
        AzureStorage.parse(text)
    assert "c2vj" not in "".join(traceback.format_exception(caught.value)).lower()


def test_tokens_are_never_sent_in_the_clear():
    with pytest.raises(ConfigurationError, match="https"):
        AzureStorage.parse("http://shop.queue.core.windows.net", Credential())


def test_a_credential_of_the_wrong_kind_is_refused_at_once():
    with pytest.raises(ConfigurationError, match="token credential"):
        AzureStorage.parse(QUEUES, KEY)
