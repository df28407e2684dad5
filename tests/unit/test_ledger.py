from hypothesis import given, settings
from hypothesis import strategies as st

from modelshelf_sidecar.cache.ledger import Ledger

FILES = {"a": 100, "b": 200, "c": 400, "d": 800}
claims = st.lists(st.sets(st.sampled_from(sorted(FILES)), min_size=1), max_size=6)


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(claims, claims, st.integers(1, 1500))
def test_victims_are_enough_in_order_and_none_goes_for_nothing(idle, held, short):
    files = {f"idle{i}": items for i, items in enumerate(idle)}
    candidates = list(files)
    files |= {f"held{i}": items for i, items in enumerate(held)}
    ledger = Ledger(budget=0)
    for owner, items in files.items():
        ledger.claim(owner, {owner: 1} | {item: FILES[item] for item in items})

    def freed_files(owners):
        staying = set().union(*(files[owner] for owner in files if owner not in owners))
        return set().union(*(files[owner] for owner in owners)) - staying

    def freed(owners):
        return len(owners) + sum(FILES[item] for item in freed_files(owners))

    victims, before = ledger.victims(short, candidates), ledger.total

    if freed(candidates) < short:
        assert victims is None
        return
    enough = next(candidates[:n] for n in range(7) if freed(candidates[:n]) >= short)
    assert set(victims) <= set(enough)
    assert freed_files(victims) == freed_files(enough)
    for victim in victims:
        assert files[victim] & freed_files(victims) or freed(set(victims) - {victim}) < short
        ledger.release(victim)
    assert before - ledger.total == freed(victims) >= short
