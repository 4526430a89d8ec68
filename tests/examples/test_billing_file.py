"""The billing example reads a user's CSV rightly, or names the line that it cannot."""

from decimal import Decimal

import pytest

from examples.billing.transactions import BadFile, count_transactions, read_transactions

HEADER = "id,customer,service,amount\n"
PLAIN = HEADER + "t1,Zoë Ltd,card,1234.50\nt2,Acme,transfer,-7.25\n"


def saved(tmp_path, content):
    path = tmp_path / "file.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , ").replace("card", "Card").replace("amount", "AMOUNT"),
        "March, all accounts\n\n" + PLAIN + ",,,\n\n",
        PLAIN.replace("ë ", "e\u0308\xa0"),
        'amount,note,service,customer,id\n1234.5,"a\nb",card,Zoë Ltd,t1\n-7.25,,transfer,Acme,t2',
    ],
)
def test_the_ways_of_saving_a_file_give_the_same_transactions(tmp_path, content):
    assert [each[2:] for each in read_transactions(saved(tmp_path, content), "batch")] == [
        ("t1", "Zoë Ltd", "card", Decimal("1234.50")),
        ("t2", "Acme", "transfer", Decimal("-7.25")),
    ]


@pytest.mark.parametrize(
    "amount",
    ["1.234", "1,234", "1,234.50", "1.23E+05", "NaN", "", "(7.25)", "$5", "1_000", "9" * 10],
)
def test_an_amount_that_could_be_misread_is_refused(tmp_path, amount):
    with pytest.raises(BadFile, match="line 4: the amount"):
        count_transactions(saved(tmp_path, f'{PLAIN}t3,Acme,card,"{amount}"\n'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "t3,Acme,card,12,50\n", "line 4: 5 fields"),
        (PLAIN + "t1,Acme,card,1\n", "line 4: the id 't1' is on line 2 too"),
        (PLAIN + "Total,,,1227.25\n", "line 4: the customer is empty"),
        (PLAIN + 't3,"Acme,card,1\nt4,Acme,card,1\n', "line 4: .* quotes"),
        (PLAIN + 't3,"Acme,card,1\nt4,Acme",card,1\n', "line 4: .* quotes"),
        (PLAIN.encode("cp1252"), "line 2: it is not UTF-8"),
        (PLAIN.encode("utf-16"), "line 1: expected UTF-8"),
        ("id,customer,service,amount,amount\n", "line 1: .* once each"),
        (HEADER, "no transactions"),
        ("", "line 1: expected"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(BadFile, match=message):
        count_transactions(saved(tmp_path, content))
