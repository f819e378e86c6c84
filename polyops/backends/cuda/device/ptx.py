"""PTX instructions as functions of `Value`s."""

import functools
import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir

from polyops.backends.cuda.key import ACCESS_BYTES
from polyops.codegen.simd import Value, concatenate, constant, fma, halves, where
from polyops.codegen.simd.target import builder
from polyops.codegen.simd.value import agree, llvm_type
from polyops.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT16, UINT32, UINT64

_REGISTERS = {UINT16: "h", UINT32: "r", INT32: "r", UINT64: "l", INT64: "l", FLOAT32: "f", FLOAT64: "d"}
_SHARED_SPACE, _CONSTANT_SPACE = 3, 4


def instruction(text: str, results: Sequence[np.dtype], *operands: Value, ordered: bool = False) -> list[Value]:
    """`$0` and on are the results, then the operands. An `ordered` one is never moved, merged or dropped."""
    constraints = ["=" + _REGISTERS[dtype] for dtype in results] + [_REGISTERS[value.dtype] for value in operands]
    kinds = [llvm_type(dtype) for dtype in results]
    returned = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else ir.VoidType()
    signature = ir.FunctionType(returned, [value.llvm.type for value in operands])
    assembly = ir.InlineAsm(signature, text, ",".join(constraints + ["~{memory}"] * ordered), ordered)
    call = builder().call(assembly, [value.llvm for value in operands])
    if len(results) == 1:
        return [Value(call, results[0])]
    return [Value(builder().extract_value(call, i), dtype) for i, dtype in enumerate(results)]


def pinned(value: Value) -> Value:
    """A value that is computed here. LLVM would put that off until after later branches, and spill its operands."""
    words = (instruction("mov.b32 $0, $1;", [UINT32], word, ordered=True)[0] for word in value.view(UINT32).split())
    return concatenate(list(words)).view(value.dtype)


def _lanewise(opcode: str, *operands: Value) -> Value:
    text = f"{opcode} {', '.join(f'${i}' for i in range(len(operands) + 1))};"
    lanes = zip(*(operand.split() for operand in operands), strict=True)
    return concatenate([instruction(text, [operands[0].dtype], *lane)[0] for lane in lanes])


def _suffix(value: Value) -> str:
    return f"f{8 * value.dtype.itemsize}"


def _in_constant_memory(number: float) -> Value:
    module, name = builder().module, "number_" + struct.pack("d", number).hex()
    variable = module.globals.get(name) or ir.GlobalVariable(module, llvm_type(FLOAT64), name, _CONSTANT_SPACE)
    variable.initializer = constant(number, FLOAT64).llvm
    return Value(builder().load(variable), FLOAT64)


class CudaTarget:
    has_cheap_branches = False

    def __init__(self, capability: tuple[int, int]) -> None:
        self.is_ampere = capability >= (8, 0)

    def multiply(self, a: Value, b: Value) -> Value:
        return _lanewise(f"mul.rn.{_suffix(a)}", a, b)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return _lanewise(f"fma.rn.{_suffix(a)}", a, b, c)

    def maximum(self, a: Value, b: Value, keep_nan: bool) -> Value:
        if not keep_nan:
            return _lanewise("max.f32", a, b) if a.dtype == FLOAT32 else where(a > b, a, b)
        if self.is_ampere and a.dtype == FLOAT32:
            return _lanewise("max.NaN.f32", a, b)
        # As that instruction does, this gives the same bits in any order: +0 over -0, and one NaN for all.
        return where(a.is_nan() | b.is_nan(), math.nan, _lanewise(f"max.{_suffix(a)}", a, b))

    def reciprocal(self, value: Value) -> Value:
        return _lanewise("rcp.approx.ftz.f32", value) if value.dtype == FLOAT32 else 1 / value

    def quotient(self, a: Value, b: Value) -> Value:
        return _lanewise("div.full.f32", a, b) if a.dtype == FLOAT32 else a / b

    def sqrt(self, value: Value) -> Value:
        return _lanewise("sqrt.approx.f32" if value.dtype == FLOAT32 else "sqrt.rn.f64", value)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        # An instruction reads one constant for nothing; a float64 literal would take two more to build.
        terms = [constant(c, x.dtype) if x.dtype == FLOAT32 else _in_constant_memory(c) for c in coefficients]
        return functools.reduce(lambda higher, term: fma(higher, x, term), reversed(terms))

    def hardware_exp2(self, x: Value, factor: Value | float) -> Value | None:
        return _lanewise("ex2.approx.ftz.f32", x * factor) if x.dtype == FLOAT32 else None

    def hardware_log2(self, x: Value) -> Value | None:
        return _lanewise("lg2.approx.ftz.f32", x) if x.dtype == FLOAT32 else None

    def widen_half(self, bits: Value, dtype: np.dtype) -> Value:
        if dtype != BFLOAT16:
            return concatenate([instruction("cvt.f32.f16 $0, $1;", [FLOAT32], half)[0] for half in bits.split()])
        if bits.lanes == 1:
            return halves.widen_bfloat16(bits)
        words = bits.view(UINT32).split()
        return concatenate([half for word in words for half in (word << 16, word & 0xFFFF0000)]).view(FLOAT32)

    def round_to_half(self, value: Value, dtype: np.dtype) -> Value:
        name = "bf16" if dtype == BFLOAT16 else "f16"
        if dtype == BFLOAT16 and not self.is_ampere:
            return halves.round_to_bfloat16(value)
        lanes = value.split()
        if len(lanes) == 1 or not self.is_ampere:
            return concatenate([instruction(f"cvt.rn.{name}.f32 $0, $1;", [UINT16], lane)[0] for lane in lanes])
        pairs = zip(lanes[::2], lanes[1::2], strict=True)
        words = [instruction(f"cvt.rn.{name}x2.f32 $0, $2, $1;", [UINT32], *pair)[0] for pair in pairs]
        return concatenate(words).view(UINT16)


def largest_pair(bits: Value, is_bfloat16: bool) -> Value:
    """The largest of the 16-bit floats in the even lanes, and in the odd ones. A NaN is passed on. From sm_80."""
    larger = functools.partial(_lanewise, "max.NaN.bf16x2" if is_bfloat16 else "max.NaN.f16x2")
    return bits.view(UINT32).reduce(larger).view(UINT16)


def special(register: str) -> Value:
    return instruction(f"mov.u32 $0, %{register};", [UINT32])[0]


def _registers(size: int) -> tuple[np.dtype, int, str]:
    """The dtype and number of the registers that carry `size` bytes, and the access's PTX type."""
    if size < 4:
        return UINT16, 1, f"u{8 * size}"
    return UINT32, size // 4, "b32" if size == 4 else f"v{size // 4}.b32"


def _listed(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


def _guarded(text: str, operand: int) -> str:
    return f"{{.reg .pred live; setp.ne.u32 live, ${operand}, 0; @live {text}}}"


def load(space: str, bits: np.dtype, address: Value, lanes: int, live: Value | None = None) -> Value:
    """Aligned bytes, up to 16 in an access. Where `live` is false nothing is read, and the result is 0."""
    if (size := bits.itemsize * lanes) > ACCESS_BYTES:
        return concatenate([load(space, bits, address + offset, lanes // 2, live) for offset in (0, size // 2)])
    register, count, kind = _registers(size)
    text = f"ld.{space}.{kind} {_listed(0, count)}, [${count}];"
    if live is not None:
        text = "".join(f"mov.b{8 * register.itemsize} ${i}, 0; " for i in range(count)) + _guarded(text, count + 1)
    operands = (address,) if live is None else (address, live.astype(UINT32))
    loaded = concatenate(instruction(text, [register] * count, *operands, ordered=True))
    return loaded.astype(UINT8) if size == 1 else loaded.view(bits)


def prefetch(address: Value, live: Value) -> None:
    instruction(_guarded("prefetch.global.L2 [$0];", 1), [], address, live.astype(UINT32), ordered=True)


def _accesses(bits: Value) -> Iterator[tuple[int, str, list[Value]]]:
    """The offset, PTX type and registers of each access that writing `bits` takes."""
    size = bits.dtype.itemsize * bits.lanes
    register, count, kind = _registers(min(size, ACCESS_BYTES))
    words = (bits.astype(UINT16) if size == 1 else bits.view(register)).split()
    return ((4 * start, kind, words[start : start + count]) for start in range(0, len(words), count))


def store(space: str, address: Value, bits: Value, live: Value | None = None) -> None:
    for offset, kind, words in _accesses(bits):
        text = f"st.{space}.{kind} [$0], {_listed(1, len(words))};"
        if live is not None:
            text, words = _guarded(text, len(words) + 1), [*words, live.astype(UINT32)]
        instruction(text, [], address + offset, *words, ordered=True)


def atomic_add(space: str, address: Value, value: Value) -> Value:
    """Returns what was there. The name of the space may follow that of a memory order."""
    text = f"atom.{space}.add.u{8 * value.dtype.itemsize} $0, [$1], $2;"
    return instruction(text, [value.dtype], address, value, ordered=True)[0]


def butterfly(value: Value, distance: int) -> Value:
    """The value of the thread in this warp whose number differs by the bit `distance`."""
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    words = [instruction(text, [UINT32], word, ordered=True)[0] for word in value.view(UINT32).split()]
    return concatenate(words).view(value.dtype)


def from_thread(word: Value, thread: Value) -> Value:
    """The word that another thread of this warp offers. Its number wraps around."""
    return instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [UINT32], word, thread, ordered=True)[0]


def multiply_high(a: Value, b: Value) -> Value:
    """The upper half of an unsigned product, which must leave the sign bit clear."""
    return _lanewise(f"mul.hi.u{8 * a.dtype.itemsize}", a, b)


def add_product(total: Value, a: Value, b: Value) -> Value:
    """An int64 plus the product of two int32s. The assembler makes one instruction of this, and three of mad.wide."""
    text = "{.reg .s64 product; mul.wide.s32 product, $1, $2; add.s64 $0, product, $3;}"
    return concatenate([instruction(text, [INT64], a[i], b, total[i])[0] for i in range(max(total.lanes, a.lanes))])


def funnel(low: Value, high: Value, shift: Value | int) -> Value:
    """32 bits of the two words joined, from bit `shift` up."""
    return instruction("shf.r.wrap.b32 $0, $1, $2, $3;", [UINT32], *agree(low, high, shift))[0]


def shared_memory(name: str, size: int) -> Value:
    """The address of a block's `size` bytes of that name."""
    module, kind = builder().module, ir.ArrayType(ir.IntType(8), size)
    variable = module.globals.get(name) or ir.GlobalVariable(module, kind, name, _SHARED_SPACE)
    variable.linkage, variable.align = "internal", 16
    variable.initializer = variable.value_type(ir.Undefined)
    return Value(builder().ptrtoint(variable, llvm_type(INT64)), INT64).astype(UINT32)


def in_block(address: Value, rank: Value) -> Value:
    """A shared address, as it is in another block of the cluster."""
    return instruction("mapa.shared::cluster.u32 $0, $1, $2;", [UINT32], address, rank)[0]


def expect_bytes(barrier: Value, count: Value) -> None:
    """Sets up a barrier in shared memory that opens when `count` bytes have been sent to it."""
    text = "mbarrier.init.shared::cta.b64 [$0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    instruction(text + " fence.mbarrier_init.release.cluster;", [], barrier, count, ordered=True)


def send(address: Value, value: Value, barrier: Value) -> None:
    for offset, kind, words in _accesses(value):
        text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0], {_listed(2, len(words))}, [$1];"
        instruction(text, [], address + offset, barrier, *words, ordered=True)


def wait_for_bytes(barrier: Value) -> None:
    text = "{.reg .pred open; again: mbarrier.try_wait.parity.shared::cta.b64 open, [$0], 0; @!open bra again;}"
    instruction(text, [], barrier, ordered=True)


def block_vote(operation: str, condition: Value) -> Value:
    """The "and" or "or" of a condition over the block, all of whose threads must come here."""
    text = f"{{.reg .pred p; setp.ne.u32 p, $1, 0; bar.red.{operation}.pred p, 0, p; selp.u32 $0, 1, 0, p;}}"
    return instruction(text, [UINT32], condition.astype(UINT32), ordered=True)[0] != 0


def wait_for_block() -> None:
    order("bar.sync 0;")


def order(text: str) -> None:
    """A barrier or fence."""
    instruction(text, [], constant(0, UINT32), ordered=True)
