import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.search.fuzz_targets import TARGETS


@pytest.mark.parametrize(("check", "samples"), [(c, s()) for c, s in TARGETS.values()], ids=TARGETS)
@given(data=st.data(), noise=st.binary(max_size=8), cut=st.integers(0, 8))
def test_decoding_a_damaged_sample_raises_only_documented_errors(check, samples, data, noise, cut):
    sample = data.draw(st.sampled_from(samples))
    at = data.draw(st.integers(0, len(sample)))
    check(sample[:at] + noise + sample[at + cut :])
