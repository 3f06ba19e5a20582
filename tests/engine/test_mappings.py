import jax
import pytest

from jaxem.engine import mappings


@pytest.mark.parametrize(("count", "cleared"), [(60, 0), (80, 1)])
def test_compiled_programs_are_dropped_near_the_limit_on_mappings(count, cleared, tmp_path, monkeypatch):
    calls = []
    for name, text in (("_MAPPINGS", "a mapping\n" * count), ("_MAPPING_LIMIT", "100\n")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(mappings, name, tmp_path / name)
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(None))
    mappings._count_mappings.cache_clear()
    mappings.make_room_to_compile()
    assert len(calls) == cleared
