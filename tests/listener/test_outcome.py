"""What becomes of a message's items."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from listener.options import HandlerOptions
from listener.rules.outcome import Action, Deferral, Failure, Progress, Release, divide, triage
from pubsub.wire import Pack

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
outcomes = st.one_of(
    st.none(),
    st.builds(Deferral, st.floats(0, 604_800)),
    st.builds(Release, st.integers(1, 5), st.integers(0, 30)),
    st.builds(
        Failure, st.just("why"), st.booleans(), st.none() | st.floats(0, 604_800), st.booleans()
    ),
)


def pack_of(size, **counters):
    return Pack([f"id{n}" for n in range(size)], 1, [b"%d" % n for n in range(size)], **counters)


@seeded
@given(st.lists(outcomes, min_size=1, max_size=30), st.integers(0, 6), st.integers(1, 6))
def test_each_unsuccessful_item_is_in_one_piece_and_pays_only_for_itself(outcomes, before, most):
    pack = pack_of(len(outcomes), attempts=before, reads=3, alone=True)
    unsuccessful = {index: outcome for index, outcome in enumerate(outcomes) if outcome}
    pieces = divide(
        Progress(pack, None), unsuccessful, HandlerOptions.checked(max_attempts=most), now=9
    )
    placed = [
        (int(body), item_id, piece)
        for piece in pieces
        for item_id, body in zip(piece.pack.ids, piece.pack.bodies, strict=True)
    ]
    assert sorted(index for index, _, _ in placed) == sorted(unsuccessful)
    for index, item_id, (part, delay, _) in placed:
        outcome = unsuccessful[index]
        assert (item_id, part.enqueued, part.reads, part.alone) == (f"id{index}", 1, 0, False)
        assert 0 <= delay <= 604_800
        if isinstance(outcome, Release):
            assert (part.attempts, part.death, delay) == (before, None, outcome.after)
            assert len(part) <= outcome.piece_size
        elif isinstance(outcome, Deferral):
            assert (part.attempts, part.death) == (before, None)
            assert delay >= outcome.after
        elif outcome.final or before + 1 >= most:
            assert (len(part), part.death.reason) == (1, "why")
        else:
            assert (part.attempts, part.death) == (before + 1, None)
            assert delay >= (1 if outcome.after is None else outcome.after)


def crash_until_dead(most):
    """The actions on a lone item that kills its process whenever it runs."""
    stored, actions = pack_of(1), []
    while Action.DEAD not in actions:
        pack = Pack(**{name: getattr(stored, name) for name in Pack.__slots__})
        actions.append(triage(pack, len(actions) + 1, most))
        if actions[-1] is not Action.RUN:
            pack.alone = actions[-1] is Action.RUN_AS_SUSPECT
            stored = pack
    return actions


@pytest.mark.parametrize("most", [2, 3, 5, 10, 25])
def test_a_killer_runs_five_times_at_most_and_last_of_all_alone(most):
    actions = crash_until_dead(most)
    assert len(actions) - 1 == max(3, min(5, most))
    assert actions[-2] is Action.RUN_AS_SUSPECT


def test_with_one_attempt_a_suspect_still_runs_alone_twice_before_it_is_dead():
    assert crash_until_dead(1) == [Action.RUN, *[Action.RUN_AS_SUSPECT] * 2, Action.DEAD]


@seeded
@given(st.integers(1, 40), st.lists(st.integers(1, 5), max_size=20), st.integers(1, 5))
def test_crashes_in_company_never_make_a_dead_letter(size, gaps, most):
    pack, reads = pack_of(size), 0
    for gap in gaps:
        reads += gap
        assert triage(pack, reads, most) is not Action.DEAD
        assert pack.attempts < most
        assert size == 1 or pack.attempts == 0


def test_a_pack_runs_alone_after_two_crashes_and_is_split_only_if_it_crashes_then():
    assert triage(pack_of(100), 2, 5) is Action.RUN
    pack = pack_of(100)
    assert triage(pack, 3, 5) is Action.RUN_AS_SUSPECT
    pack.alone = True
    assert triage(pack, 4, 5) is Action.SPLIT
    piece = pack.piece(range(4))
    assert triage(piece, 1, 5) is Action.RUN_AS_SUSPECT
    assert triage(piece, 2, 5) is Action.RUN_AS_SUSPECT  # Another piece crashed while it waited.
    piece.alone = True
    assert triage(piece, 3, 5) is Action.SPLIT
