"""A small run of kills.py."""

from tests.outbox import kills


def test_exactly_the_committed_items_arrive_though_publishers_are_killed(
    postgres, tmp_path, monkeypatch
):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "store"))
    figures = kills.run(postgres.new_database(), tmp_path, 200, 4, quick=True, idle=0)
    kills.check(figures)
    assert 176 <= figures["committed"] < 180
