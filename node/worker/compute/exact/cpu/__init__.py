"""The tuned CPU back end: integer vector kernels that llvmlite builds at run time.

Tokens lie along a vector's lanes, 16 to a *tile*. Activations are tiles × features × 16 floats.
Once rounded they are tiles × pairs of features × 16 × 2 int16, with scales of tiles × blocks × 16.
A sum over features then adds whole vectors, so its order is the same at any vector width, and one
multiply-add instruction takes a pair of features of every token in a vector.
"""
