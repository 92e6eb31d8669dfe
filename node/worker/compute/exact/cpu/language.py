"""A small language for writing kernels: Python functions that emit LLVM code when they are called.

Arithmetic on a `Value` emits one instruction, with no fast-math flag, so LLVM may neither fuse nor
reorder floats. `for index in loop(n)` emits a loop, and runs its own body once. A plain Python loop
unrolls.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from llvmlite import ir

from node.worker.compute.exact.cpu.targets import InstructionSet

LANES = 16
FLOAT = ir.FloatType()
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
POINTER = ir.PointerType()
P = TypeVar("P", bound="Pointer")

_builder: ContextVar[Any] = ContextVar("builder")
_target: ContextVar[InstructionSet] = ContextVar("target")


def builder() -> Any:
    return _builder.get()


def target() -> InstructionSet:
    return _target.get()


def vector_of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _operator(of_floats: str, of_integers: str, *, reflected: bool = False) -> Any:
    def emit(self: "Value", other: "Operand") -> "Value":
        left, right = _alike(self, other)
        method = getattr(builder(), of_floats if self.element == FLOAT else of_integers)
        return Value(method(right, left) if reflected else method(left, right))

    return emit


def _comparison(symbol: str) -> Any:
    def emit(self: "Value", other: "Operand") -> "Value":
        compare = builder().fcmp_ordered if self.element == FLOAT else builder().icmp_signed
        return Value(compare(symbol, *_alike(self, other)))

    return emit


BinaryOperator = Callable[["Value", "Operand"], "Value"]


class Value:
    """A number or a vector in a kernel. A number is broadcast when it meets a vector."""

    __array_ufunc__ = None  # So that a NumPy constant on the left defers to this class.
    TYPE: ClassVar[Any] = INT64  # As a kernel's parameter.

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.lanes: int = raw.type.count if isinstance(raw.type, ir.VectorType) else 0
        self.element = raw.type.element if self.lanes else raw.type

    __add__: BinaryOperator = _operator("fadd", "add")
    __radd__: BinaryOperator = __add__
    __sub__: BinaryOperator = _operator("fsub", "sub")
    __rsub__: BinaryOperator = _operator("fsub", "sub", reflected=True)
    __mul__: BinaryOperator = _operator("fmul", "mul")
    __rmul__: BinaryOperator = __mul__
    __rtruediv__: BinaryOperator = _operator("fdiv", "", reflected=True)
    __floordiv__: BinaryOperator = _operator("", "udiv")
    __mod__: BinaryOperator = _operator("", "urem")
    __and__: BinaryOperator = _operator("", "and_")
    __or__: BinaryOperator = _operator("", "or_")
    __lshift__: BinaryOperator = _operator("", "shl")
    __rshift__: BinaryOperator = _operator("", "lshr")
    __lt__: BinaryOperator = _comparison("<")
    __gt__: BinaryOperator = _comparison(">")
    __ge__: BinaryOperator = _comparison(">=")

    def equals(self, other: "Operand") -> "Value":
        return Value(builder().icmp_signed("==", *_alike(self, other)))

    def __neg__(self) -> "Value":
        return Value(builder().fneg(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `when` or `select`")

    def cast(self, instruction: str, element: Any) -> "Value":
        """Convert each lane with the builder's method of that name, such as `sitofp`."""
        kind = vector_of(element, self.lanes) if self.lanes else element
        return Value(getattr(builder(), instruction)(self.raw, kind))

    def view(self, element: Any, lanes: int) -> "Value":
        return Value(builder().bitcast(self.raw, vector_of(element, lanes)))

    def lane(self, number: int) -> "Value":
        return Value(builder().extract_element(self.raw, INT32(number)))

    def broadcast(self, lanes: int = LANES) -> "Value":
        empty = ir.Constant(vector_of(self.element, lanes), ir.Undefined)
        first = Value(builder().insert_element(empty, self.raw, INT32(0)))
        return shuffle(first, first, [0] * lanes)


class Float(Value):
    """A kernel's float32 parameter."""

    TYPE = FLOAT


Operand = Value | int | float | np.float32


def constant(number: float | Sequence[int], element: Any = FLOAT, lanes: int = LANES) -> Value:
    return Value(ir.Constant(vector_of(element, lanes) if lanes else element, number))


def _alike(left: Operand, right: Operand) -> tuple[Any, Any]:
    known = [each for each in (left, right) if isinstance(each, Value)]
    element, lanes = known[0].element if known else INT64, max([0, *(x.lanes for x in known)])

    def raw(operand: Operand) -> Any:
        if not isinstance(operand, Value):
            return constant(
                float(operand) if element == FLOAT else int(operand), element, lanes
            ).raw
        return operand.raw if operand.lanes == lanes else operand.broadcast(lanes).raw

    return raw(left), raw(right)


def _index(number: Value | int) -> Any:
    return number.raw if isinstance(number, Value) else INT64(number)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return Value(builder().select(condition.raw, *_alike(chosen, otherwise)))


def maximum(value: Value, other: Operand) -> Value:
    """Give the larger, or `other` if `value` is NaN."""
    return select(value > other, value, other)


def minimum(value: Value, other: Operand) -> Value:
    return select(value < other, value, other)


def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    mask = constant(list(order), INT32, len(order))
    return Value(builder().shuffle_vector(first.raw, second.raw, mask.raw))


def intrinsic(name: str, result: Any, *arguments: Any) -> Value:
    raws = [each.raw for each in arguments]
    module = builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in raws]), name)
    return Value(builder().call(module.globals[name], raws))


def float_function(name: str, values: Value) -> Value:
    """Apply `fabs`, `sqrt` or `rint` to a vector."""
    return intrinsic(f"llvm.{name}.v{values.lanes}f32", values.raw.type, values)


class Pointer:
    """An address in a kernel. It counts in items, which a subclass defines."""

    TYPE: ClassVar[Any] = POINTER
    ITEM: ClassVar[Any]

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def __add__(self, items: Value | int) -> Self:
        return type(self)(builder().gep(self.raw, [_index(items)], source_etype=self.ITEM))

    def __getitem__(self, item: Value | int) -> Value:
        return (self + item).load(self.ITEM)

    def __setitem__(self, item: Value | int, value: Value) -> None:
        (self + item).store(value)

    def load(self, kind: Any) -> Value:
        return Value(builder().load(self.raw, align=4, typ=kind))

    def store(self, value: Value) -> None:
        builder().store(value.raw, self.raw, align=4)

    def cast(self, kind: type[P]) -> P:
        return kind(self.raw)

    def unless(self, condition: Value, other: Self) -> Self:
        return type(self)(builder().select(condition.raw, other.raw, self.raw))

    def is_given(self) -> Value:
        return Value(builder().ptrtoint(self.raw, INT64)) > 0

    def prefetch(self) -> None:
        """Ask for this cache line to be read into the second-level cache."""
        for_reading, level, is_data = (constant(each, INT32, 0) for each in (0, 2, 1))
        intrinsic("llvm.prefetch.p0", ir.VoidType(), self, for_reading, level, is_data)

    @classmethod
    def on_stack(cls, items: int) -> Self:
        with builder().goto_entry_block():
            slot = builder().alloca(cls.ITEM, items)
        slot.align, slot.type = 64, POINTER
        return cls(slot)


class FloatPointer(Pointer):
    """The address of float32 numbers."""

    ITEM = FLOAT


class Int32Pointer(Pointer):
    """The address of 32-bit integers, or of pairs of 16-bit ones."""

    ITEM = INT32


class Int64Pointer(Pointer):
    """The address of 64-bit integers."""

    ITEM = INT64


class FloatVectors(Pointer):
    """The address of vectors of 16 floats: one for each token of a tile."""

    ITEM = vector_of(FLOAT)


class PairVectors(Pointer):
    """The address of vectors of 16 pairs of 16-bit integers."""

    ITEM = vector_of(INT32)


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._type = start.raw.type
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.raw, self._slot)


def loop(end: Value | int, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    index = Variable(Value(_index(start)))
    for _ in while_(lambda: index.value < end):
        yield index.value
        index.value += step


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().raw, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


class Routine:
    """A decorator for a function that is compiled once, and called from kernels or from Python.

    Its parameters' annotations are `Value`, `Float` or a `Pointer`. Keyword-only parameters are
    known at compile time, and each setting of them is compiled apart.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self.name = emit.__name__
        self._emit = emit
        parameters = inspect.signature(emit).parameters.values()
        self.kinds = [x.annotation for x in parameters if x.kind != x.KEYWORD_ONLY]

    def __call__(self, *arguments: Value | Pointer | int, **settings: bool) -> None:
        raws = [INT64(each) if isinstance(each, int) else each.raw for each in arguments]
        builder().call(self.define(builder().module, target(), **settings), raws)

    def define(self, module: Any, instruction_set: InstructionSet, **settings: bool) -> Any:
        name = "_".join([self.name, *(key for key, is_set in settings.items() if is_set)])
        if name not in module.globals:
            signature = ir.FunctionType(ir.VoidType(), [kind.TYPE for kind in self.kinds])
            function = ir.Function(module, signature, name)
            function.attributes.add("noinline")
            function.attributes.add("nounwind")
            entry, body = function.append_basic_block(), function.append_basic_block()
            ir.IRBuilder(entry).branch(body)
            tokens = _builder.set(ir.IRBuilder(body)), _target.set(instruction_set)
            try:
                pairs = zip(self.kinds, function.args, strict=True)
                self._emit(*(kind(argument) for kind, argument in pairs), **settings)
                builder().ret_void()
            finally:
                _builder.reset(tokens[0])
                _target.reset(tokens[1])
        return module.globals[name]
