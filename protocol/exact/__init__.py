"""The definition of `--precision exact`: a training step that has the same bits on every machine.

It is written to be read, and is slow. Workers run faster back ends that equal it bit for bit.
Any change to a result needs a new name in `ARITHMETIC`.
"""

ARITHMETIC = "exact-1"
