"""Settings, as people type them."""

import base64
from pathlib import Path

import pytest

from pubsub import AsyncPublisher
from pubsub.settings import read_settings
from triggers.errors import ConfigurationError
from triggers.local import LocalBusAddress

KEY = base64.b64encode(b"not a real key, but a secret here").decode()
ACCOUNT = f"AccountName=books;AccountKey={KEY};QueueEndpoint=http://127.0.0.1:1/books"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("typed", ["./data", "data/", " './data'\n", "~/data", Path("data")])
def test_a_folder_needs_no_other_setting_and_is_not_made_until_used(typed, tmp_path):
    settings = read_settings(storage=typed)
    assert settings.storage.folder == tmp_path.resolve() / "data"
    assert isinstance(settings.bus, LocalBusAddress)
    assert not list(tmp_path.iterdir())


def test_arguments_override_the_environment(monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", f'"{ACCOUNT};"\r\n')
    monkeypatch.setenv("WAKEQ_BUS", " None ")
    assert (read_settings().storage.account, read_settings().bus) == ("books", None)
    given = read_settings(storage="./data", bus="./bus")
    assert (given.storage.account, type(given.bus)) == ("embedded", LocalBusAddress)
    assert KEY not in repr(read_settings())


@pytest.mark.parametrize("unset", [None, "", "  "])
def test_no_storage_is_an_error_that_shows_the_choices(unset):
    with pytest.raises(ConfigurationError, match=r"No storage is named.*WAKEQ_STORAGE.*folder"):
        read_settings(storage=unset)


def test_azure_storage_never_falls_back_to_polling():
    with pytest.raises(ConfigurationError, match=r"No bus is named.*none to poll"):
        read_settings(storage=ACCOUNT)


@pytest.mark.parametrize(
    "typo",
    [
        "books",
        "$STORAGE",
        "${HOME}/data",
        KEY,
        "/" + KEY[1:-2] + "==",
        ACCOUNT.replace("AccountKey", "AcountKey"),
        ACCOUNT.replace(";", ","),
        f"WAKEQ_STORAGE={ACCOUNT}",
        f"Endpoint=sb://127.0.0.1/;SharedAccessKeyName=k;SharedAccessKey={KEY}",
        "htps://127.0.0.1/books",
        ACCOUNT.encode(),
        5,
    ],
    ids=range(12),
)
def test_a_typo_is_never_taken_for_a_folder_and_its_key_is_not_shown(typo):
    with pytest.raises(ConfigurationError) as refusal:
        read_settings(storage=typo, bus="none")
    assert KEY[1:-2] not in str(refusal.value)


@pytest.mark.parametrize("name", ["create", "websockets"])
def test_a_switch_given_as_text_is_refused(name):
    with pytest.raises(TypeError, match=f"{name} must be True or False"):
        read_settings(storage="./data", **{name: "false"})


@pytest.mark.parametrize("name", ["store", "subscription"])
def test_an_unknown_argument_is_refused(name):
    with pytest.raises(TypeError, match=name):
        AsyncPublisher(storage="./data", **{name: "x"})
