import pytest

from tests.fuzz.mutate import FORMATS, attempt, fuzz
from tests.fuzz.mutation_seeds import write_seeds


@pytest.mark.parametrize("kind", FORMATS)
def test_the_seeds_are_sound(tmp_path, kind):
    for path in dict.fromkeys(write_seeds(kind, tmp_path)):
        assert attempt(path, ["ref"]) == ("result", ""), path.name


@pytest.mark.parametrize(("backends", "numbers"), [(["ref"], range(240)), (["neon", "ref"], range(240, 270))])
def test_a_damaged_file_ends_in_a_result_or_an_armlet_error(tmp_path, backends, numbers):
    outcomes = set()
    for _, path, outcome, detail in fuzz(numbers, tmp_path, backends, seconds=300):
        assert outcome in ("result", "refused"), f"{path.name}: {outcome}\n{detail}"
        outcomes.add(outcome)
    assert outcomes == {"result", "refused"}
