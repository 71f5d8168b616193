"""Writes random tensor programs as Python source, running each line as it is written to learn its shape.

An `exact` program keeps to small whole numbers, so that casts and comparisons can't magnify a rounding difference.
A `smooth` one has transcendental functions and no jumps. `ComplexProgram` is a smooth one on complex numbers.
"""

import math
import random

import torch

SIZES = (1, 2, 3, 4, 5, 6, 8, 9, 16, 17, 33, 70)
EXACT_DTYPES = ("float32", "float64", "int64", "int32", "int16", "uint8", "bool", "bfloat16", "float16")
MOST_ELEMENTS = 1 << 17

EXACT_UNARY = ("-{}", "{}.abs()", "{}.relu()", "({} * 2)", "({} + 1)", "({} > 0)", "({} != 1)", "{}.clamp(-2, 3)")
EXACT_BINARY = (
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "torch.maximum({}, {})",
    "({} < {})",
    "torch.where({0} > 0, {0}, {1})",
)
EXACT_REDUCTIONS = ("sum", "amax", "amin", "any", "all", "argmax")
SMOOTH_UNARY = ("{}.tanh()", "{}.sigmoid()", "{}.sin()", "{}.erf()", "(-{}.square()).exp()", "({} * 0.5)", "F.gelu({})")
SMOOTH_BINARY = ("({} + {})", "({} - {})", "({} * {})", "({} / ({}.square() + 1))", "torch.lerp({}, {}, 0.3)")
SMOOTH_REDUCTIONS = ("sum", "mean", "logsumexp")


class Program:
    def __init__(self, seed, exact):
        self.random, self.exact = random.Random(seed), exact
        self.generator = torch.Generator().manual_seed(seed)
        self.scope = {"torch": torch, "F": torch.nn.functional}
        self.arguments, self.names, self.lines = {}, [], []
        self.argument([self.random.choice(SIZES) for _ in range(self.random.randint(1, 3))])
        moves = [self.unary, self.binary, self.binary, self.reduce, self.view, self.view, self.cast, self.join]
        moves += [self.write, self.write, self.write_some] if exact else [self.normalise, self.multiply]
        wanted = self.random.randint(3, 14)
        while len(self.lines) < wanted:
            self.random.choice(moves)(self.pick())
        returned = {self.names[-1], *self.random.sample(self.names, 2)}
        body = [*self.lines, f"return {', '.join(sorted(returned))},"]
        self.source = f"def program({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self):
        scope = {"torch": torch, "F": torch.nn.functional}
        exec(self.source, scope)
        return scope["program"]

    def pick(self):
        return self.random.choice(self.names[-3:] if self.random.random() < 0.7 else self.names)

    def argument(self, shape):
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.3 else range(len(shape))
        stored = [shape[dim] for dim in order]
        if self.exact:
            tensor = torch.randint(0, 4, stored, generator=self.generator).to(
                getattr(torch, self.random.choice(EXACT_DTYPES))
            )
        else:
            tensor = self.normal(stored)
        name = f"a{len(self.arguments)}"
        self.arguments[name] = tensor.permute([list(order).index(dim) for dim in range(len(shape))])
        self.scope[name] = self.arguments[name].clone()
        self.names.append(name)
        return name

    def normal(self, shape):
        return torch.randn(shape, generator=self.generator)

    def define(self, expression):
        try:
            value = eval(expression, self.scope)
        except (RuntimeError, IndexError):  # eager refuses it, as it does the negation of a bool
            return
        if 0 < value.numel() <= MOST_ELEMENTS and value.cdouble().abs().max() <= 100:
            name = f"t{len(self.lines)}"
            self.scope[name] = value
            self.names.append(name)
            self.lines.append(f"{name} = {expression}")

    def shape(self, name):
        return list(self.scope[name].shape)

    def dim(self, name):
        return self.random.randrange(max(self.scope[name].ndim, 1))

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier value where one does, else a new argument."""
        for other in self.random.sample(self.names, len(self.names)):
            pairs = list(zip(self.shape(x)[::-1], self.shape(other)[::-1], strict=False))
            if self.random.random() < 0.7 and all(a == b or 1 in (a, b) for a, b in pairs):
                return other
        shape = [1 if self.random.random() < 0.3 else size for size in self.shape(x)]
        return self.argument(shape[self.random.randint(0, len(shape)) // 2 :])

    def unary(self, x):
        self.define(self.random.choice(EXACT_UNARY if self.exact else SMOOTH_UNARY).format(x))

    def binary(self, x):
        self.define(self.random.choice(EXACT_BINARY if self.exact else SMOOTH_BINARY).format(x, self.partner(x)))

    def reduce(self, x):
        name = self.random.choice(EXACT_REDUCTIONS if self.exact else SMOOTH_REDUCTIONS)
        dims = self.dim(x) if name == "argmax" else sorted({self.dim(x) for _ in range(self.random.randint(1, 3))})
        self.define(f"{x}.{name}({dims}, {self.random.random() < 0.6})")

    def view(self, x):
        shape, dim, choice = self.shape(x), self.dim(x), self.random.choice
        count, factors = math.prod(shape), []
        for _ in range(self.random.randint(0, 3)):
            factors.append(choice([d for d in range(1, min(count, 99) + 1) if count % d == 0]))
            count //= factors[-1]
        before = ":, " * dim
        options = [
            f"{x}.reshape({[*factors, count]})",
            f"{x}.permute({self.random.sample(range(len(shape)), len(shape))})",
            f"{x}[{before}{choice([0, 1])}:{choice(['', -1])}:{choice([1, 1, 2, 3])}]",
            f"{x}[{before}-1]",
            f"{x}.unsqueeze({dim}).expand({[*shape[:dim], choice([1, 2, 3]), *shape[dim:]]})",
            f"{x}.contiguous()",
        ]
        self.define(choice(options))

    def cast(self, x):
        if not self.exact:
            self.define(f"{x}.double().float()")
        elif (dtype := self.random.choice(EXACT_DTYPES)) != "uint8" or self.scope[x].double().min() >= 0:
            self.define(f"{x}.to(torch.{dtype})")

    def join(self, x):
        self.define(f"torch.{self.random.choice(['cat', 'stack'])}([{x}, {self.partner(x)}], {self.dim(x)})")

    def write(self, x):
        """In place, often through a view, from a copy so that eager has no overlap to complain of."""
        other = self.partner(x)
        method = self.random.choice(["add_", "copy_", "sub_"])
        self.mutate(x, f"{x}.{method}({other}.double().clamp(0, 2).to({x}.dtype))")

    def write_some(self, x):
        """To the elements that indices or a mask pick, half the time of an argument."""
        x = self.random.choice([x, self.random.choice(list(self.arguments))])
        dim, index = self.dim(x), f"torch.tensor([{self.random.choice([0, 1])}])"
        rows = f"{x}.flip({dim}).index_select({dim}, {index}).clamp(max=1)"
        options = [
            f"{x}.index_copy_({dim}, {index}, {rows})",
            f"{x}.index_add_({dim}, {index}, {rows})",
            f"{x}.index_fill_({dim}, {index}, 1)",
            f"{x}.masked_fill_({self.partner(x)} > 1, 0)",
            f"{x}.narrow({dim}, 1, 1).copy_({rows})",
        ]
        self.mutate(x, self.random.choice(options))

    def mutate(self, x, line):
        if 0 not in self.scope[x].stride():
            try:
                eval(line, self.scope)
            except (RuntimeError, IndexError):
                return
            self.lines.append(line)

    def normalise(self, x):
        options = [f"{x}.softmax({self.dim(x)})", f"{x}.log_softmax({self.dim(x)})", f"F.dropout({x}, 0.25)"]
        if self.shape(x)[-1:] >= [8]:
            options.append(f"F.layer_norm({x}, {self.shape(x)[-1:]}, eps=0.1)")
        self.define(self.random.choice(options))

    def multiply(self, x):
        if shape := self.shape(x):
            self.define(f"({x} @ {self.argument([shape[-1], self.random.choice(SIZES)])}) / {shape[-1]}")


class SelectingProgram(Program):
    """Starts from the rows that its argument `mask` selects. Its other arguments broadcast along those."""

    ROWS, COUNT = 13, 11

    def argument(self, shape):
        if self.arguments:
            return super().argument([1 if size % self.COUNT == 0 else size for size in shape])
        x = super().argument([self.ROWS, *shape[1:]])
        self.arguments["mask"] = self.scope["mask"] = self.mask(self.COUNT)
        self.names.clear()
        self.define(f"{x}[mask]")
        self.define(f"{x}.flip(0)[torch.where(mask)]")
        return x

    def mask(self, count):
        return torch.randperm(self.ROWS, generator=self.generator) < count

    def write_some(self, x):
        self.mutate(x, f"{x}.__setitem__({x} > 1, {x}[{x} > 1] - 1)")


COMPLEX_UNARY = (
    *("{}.conj()", "{}.conj()", "{}.real", "{}.conj().imag", "-{}", "({} * 0.5j)", "(1 - {})", "{}.square()"),
    *("({}.abs() + 1).log()", "({} * 0.1).exp()", "({} * 0.1).sin()", "torch.view_as_real({}.resolve_conj())"),
    *("torch.fft.fft({}, norm='ortho')", "torch.fft.rfft({}.real, norm='ortho')", "torch.fft.irfft({}, n=6)"),
)
COMPLEX_BINARY = (
    *("({} + {})", "({} - {})", "({} * {})", "({} / ({}.abs() + 1j))", "torch.complex({}.real, {}.imag)"),
    *("torch.polar({}.abs(), {}.real)", "{}.clone().mul_({})", "({} * 1).conj().copy_({})"),
)


class ComplexProgram(Program):
    def __init__(self, seed):
        super().__init__(seed, exact=False)

    def normal(self, shape):
        dtype = self.random.choice([torch.complex64, torch.complex64, torch.complex64, torch.float32])
        return torch.randn(shape, generator=self.generator, dtype=dtype)

    def unary(self, x):
        self.define(self.random.choice(COMPLEX_UNARY).format(x))

    normalise = unary

    def binary(self, x):
        self.define(self.random.choice(COMPLEX_BINARY).format(x, self.partner(x)))

    def cast(self, x):
        self.define(f"{x}.cdouble().cfloat()")

    def multiply(self, x):
        if shape := self.shape(x):
            weight = self.argument([*shape[: self.random.choice([0, -2])], shape[-1], self.random.choice(SIZES)])
            self.define(f"({x} @ {weight}) / {shape[-1]}")
