"""A strategy that draws any supported space."""

from gymnasium import spaces
from hypothesis import strategies as st

SHAPES = st.lists(st.integers(1, 4), max_size=2).map(tuple)
STARTS = st.integers(-3, 3)
LEAVES = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 3, shape, dtype), SHAPES, st.sampled_from(["f4", "f8", "i4", "u1"])),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 20), STARTS),
    st.lists(st.tuples(st.integers(1, 4), STARTS), min_size=1, max_size=3).map(
        lambda parts: spaces.MultiDiscrete([n for n, _ in parts], start=[start for _, start in parts])
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(inner, min_size=1, max_size=3).map(lambda parts: spaces.Dict(list(zip("zam", parts, strict=False))))
    ),
    max_leaves=4,
)
