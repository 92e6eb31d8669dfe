"""What a node tells its user of a network that is still on version 1."""

VERSION_1_WARNING = (
    "This network runs version 1 of the market. There, two of a task's three verifiers can pass "
    "faked work, a liar can move its stake out of reach, and an outage of two minutes can cost a "
    "stake or a bond. Keep the sums small, and ask its operator to run `peertune upgrade`."
)
