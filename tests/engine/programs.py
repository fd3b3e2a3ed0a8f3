"""Random whole programs: fragments that fuse or nearly do, with views and writes among them, and
calls of any operator of PyTorch that feed them or are fed by them.

Every main value has the shape [batch, n, n], so that no mixed-up axis shows in a shape.
"""

import dataclasses
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.engine import opinfo

# A fragment is a list of steps, and a step is a choice of texts. `a`, `b` and `c` are earlier
# values, `_` is the step before, and `_2` is the fragment's second step. `count` and `factor`
# are an int and a float that the caller passes.
SCALE = [
    "_ * 0.5",
    "_ / 3",
    "_.mul_(0.7)",
    "_ * -0.4",
    "_",
    "_ * _.new_tensor(0.6)",
    "_ * m.g[:, None]",
    *("_ * factor", "_ / count", "_ * _.size(-1) ** -0.5", "_ / (_.size(0) + 1)"),
]
MASK = [
    *("_", "_ + c", "c + _", "_.add_(c)", "torch.add(_, c, alpha=-2)", "_ - m.g", "_ + m.causal"),
    *("_.masked_fill(hide, -inf)", "_.masked_fill_(hide, -1e4)", "torch.where(hide, _, -30.0)"),
    *("_.masked_fill(m.future, -inf)", "_ + hide", "_.clamp(-1, 1)", "_.tanh() * 2", "_ / 2"),
    *("_.masked_fill(hide.expand_as(_), -9.0)", "_.unsqueeze(0).add(c).squeeze(0)"),
    *("torch.add(_, c, alpha=count)", "_.masked_fill(hide, -factor)", "_ + torch.ones_like(c[-1])"),
]
SOFTMAX = [*["_.softmax(-1)"] * 4, "_.softmax(1)", "F.dropout(_.softmax(2), 0.3, training=False)"]
SOFTMAX += ["F.dropout(_.softmax(-1), 0.3)", "_.double().softmax(-1).to(a.dtype)"]
LINEAR = ["F.linear(a, m.w, m.b)", "F.linear(a, m.w)", "a @ m.w + m.b", "a @ m.w2.T"]
LINEAR += ["torch.addmm(m.b, a.flatten(0, 1), m.w).view(a.shape)", "a @ b"]
ACTIVATION = ["_.relu()", "_.relu_()", "F.gelu(_)", "F.silu(_)", "_ * _.sigmoid()", "_", "_.cos()"]
RESIDUAL = ["_ + b", "b + _", "_.add_(b)", "b.add_(_)", "_", "_ - b", "_ * b", "_ + m.g"]
RESIDUAL += ["_.add(b, alpha=count)", "_ + b[-1]", "_ + factor"]
NORM = "F.batch_norm(_, m.mean, m.var, m.g, m.b, eps=0.1)"
TURN = ["_", "_.mT", "_.mT.contiguous()", "_.flatten(0, 1).view(_.shape)", "_[None].mT[0]"]
AXES = ["-1", "1", "(1, 2)", "0"]
CURVES = [
    *("_ * (-_ / 2**0.5).erfc() / 2", "_ / (1 + (-_).exp())", "_ * (1 + (_ / 2).tanh()) / 2"),
    *("_ * F.relu6(_ + 3) / 6", "_ * F.relu6(_ + 3) / 5", "_.relu().clamp(max=6)", "_.tanh_()"),
    *("_ * (1.702 * _).sigmoid()", "(_ + _.abs()) / 2", "F.leaky_relu(_)", "F.hardsigmoid(_)"),
]
BUFFERS = ["a * 2", "torch.zeros_like(a)", "a.clone()", "b.clone().mT", "a", "c.cos()[...]"]
FRAGMENTS = [
    [
        [
            "a @ b.mT",
            "(a * 0.5) @ b",
            "torch.bmm(a, b.mT / 2)",
            "torch.einsum('bqd,bkd->bqk', a, b)",
            "torch.baddbmm(c, a, b, beta=0.5, alpha=0.3)",
            "a @ b[:1].mT",
        ],
        *(SCALE, MASK, MASK, SOFTMAX),
        ["_ @ c", "_.bmm(a)", "torch.einsum('bqk,bkd->bdq', _, b)", "_ @ c[:1]"],
    ],
    [LINEAR, SCALE, ACTIVATION, RESIDUAL],
    [LINEAR, ACTIVATION, ["F.linear(a, m.w2)", "F.linear(b, m.w2, m.g)"], ["_2 * _"]],
    [
        *(["F.linear(a, m.w, m.b)"], ["_.cos()", "_.mT"], ["F.linear(a, m.w2)"]),
        *(["F.linear(a, m.w3, m.g)", "F.linear(a, _3.sum(0))"], ["_2 * _3 + _", "_"]),
    ],
    [
        ["a + b", "a"],
        ["_.pow(2)", "_ * _"],
        ["_.mean(-1, keepdim=True)", "_.mean(-1, keepdim=True)", "_.mean(1, keepdim=True)"],
        ["_ + 0.1", "_.add_(0.1)"],
        ["_1 * _.rsqrt()", "_1 / _.sqrt()", "b * _.rsqrt()", "_1.mul_(_.rsqrt())"],
        ["m.g * _", "_ * (1 + m.g)", "_", "_ * m.g[:, None]"],
    ],
    [
        ["a.mean(-1, keepdim=True)"],
        ["a - _"],
        ["_.pow(2).mean(-1, keepdim=True)", "(a - _1).pow(2).mean(-1, keepdim=True)"],
        ["_2 / (_ + 0.1).sqrt()", "(a - _1) * (_ + 0.1).rsqrt()"],
        ["_ * m.g + m.b", "_"],
    ],
    [["a + b", "a.add_(b)"], ["F.layer_norm(_, m.g.shape, m.g, m.b, 0.1)"]],
    [["a * 0.5"], ["a / 2**0.5", "b / 2**0.5", "a / 2"], ["_.erf()"], ["_ + 1"], ["_1 * _"]],
    [
        [
            "F.conv1d(a, m.kernel, m.b, padding=1)",
            "F.conv_transpose1d(a, m.kernel, padding=1)",
            "F.conv2d(a[..., None], m.kernel[..., None], padding='same')",
        ],
        [NORM, NORM, "_ * 0.5", "_"],
        ["_.reshape(a.shape)"],
        *(RESIDUAL, ACTIVATION),
    ],
    [
        ["torch.cat([-a[..., n // 2 :], a[..., : n // 2]], -1)", "a.flip(-1)"],
        ["a * b + _ * c", "a * m.w + _ * m.w2"],
    ],
    [["a @ b", "a[:1] @ b[:1] + c", "a[..., :1] @ b[:, :1]"]],
    # With axes in other orders, other brackets and other formulas.
    [
        ["a @ b", "torch.einsum('qbd,bkd->kbq', a.transpose(0, 1), b).permute(1, 0, 2)"],
        *(SCALE, TURN, MASK, TURN),
        ["_.softmax(-1)", "_.softmax(1)", "_.softmax(1).mT"],
        ["_ @ c", "c @ _.mT", "c @ _", "_.mT @ c", "torch.einsum('bkq,bdk->bqd', _, c)"],
    ],
    [
        *(["a", "a + b"], ["_.pow(2)", "_ * _", "_.mT.square()"]),
        [*(f"_.mean({axes}, keepdim=True)" for axes in AXES), "_.mean(-1)[..., None]", "_.mean(1)"],
        ["(_ + 0.1).rsqrt()", "1 / (0.1 + _).sqrt()", "(_ + 0.1).rsqrt().mT"],
        [
            "_1 * (_ * m.g)",
            "(m.g * _1) * _",
            "_1 * _ * m.g[:, None]",
            "_ * (m.w * _1)",
            "_1 / _ * b",
        ],
    ],
    [
        [f"a.mean({axes}, keepdim=True)" for axes in AXES],
        ["a - _", "(a.mT - _.mT).mT"],
        [f"_.pow(2).mean({axes}, keepdim=True)" for axes in AXES],
        ["_2 / (_ + 0.1).sqrt()", "m.g / (_ + 0.1).sqrt() * _2", "_2 / ((_ + 0.1).sqrt() / m.g)"],
        ["_ + m.b", "_ * m.g[:, None] + m.b[:, None]", "_ * m.w + m.w2", "_ + (m.b - b)", "_"],
    ],
    [LINEAR, TURN, [*ACTIVATION, *CURVES, NORM], TURN, RESIDUAL],
    # Constants that are made from a part of a dynamic tensor, or from its sizes.
    [
        ["a[-1]", "a[:1]", "a[:, :1]", "a[-2:, 0]", "a.sum(0).mT", "m.w.expand_as(a)[0]", "a"],
        [
            *("torch.ones_like(_)", "torch.zeros_like(_)", "torch.full_like(_, count)", "_ * 0"),
            *("_.new_full(_.shape, factor)", "_.new_ones(n)", "torch.empty_like(_).fill_(2)"),
            *("torch.arange(_.numel()).view(_.shape)", "m.g.expand_as(_)", "m.g.type_as(_)"),
        ],
        ["_", "_ * m.g", "_.cumsum(0)", "_.sum()", "_.add_(1)"],
        ["b + _", "b * _.sum()", "F.linear(b, m.w) + _", "torch.cat([_, b])[: b.size(0)]"],
    ],
]
FOR_USER_RULES = [
    [["-a", "a.neg_()"], ["-_", "_.neg_()"]],
    [["a * 1", "a.mT.mT", "a.clone()", "a.mT.contiguous().mT"], ["_", "_ * 1", "_.add_(b)"]],
    [["a.sin()"], ["_ * b", "_.mT"], ["a.cos()"], ["_ + _2"]],
    [["a.mT"], ["_.abs()", "_.tanh_()", "_ * 3"], ["_.exp()", "_", "_ + b"], ["_.mT"]],
    [["a.atan()"], ["b.atan()", "(_ + b).atan()"], ["c.atan()", "_1.atan()"], ["_1 * _2 - _"]],
    [["torch.cat([a, b, c], 1)"], ["_[:, n : 2 * n]", "_[:, :n]"], ["_.cos()", "_", "_.mul_(2)"]],
    *[
        [
            *(BUFFERS, ["into(double, _, b)", "into(double, _, a)", "into(gather, _, b)"]),
            [*BUFFERS, "c", "_1", "_1.mT"],
            ["into(bend, _, _2)", "into(bend, _, _2)", "into(bend, _, _1.mT)", "into(bend, _, b)"],
        ]
    ]
    * 3,
    [BUFFERS, ["_.cos()", "_"], ["into(gather, _1, b)"], ["_2 - _", "_ - _.cos()", "_ - _1.cos()"]],
    [BUFFERS, ["_.mul_(4)", "_ * 4"], ["_.sub_(b)", "_1.sub_(c)", "_.sub_(_1)", "_ - b"]],
    [BUFFERS, ["_.asinh()"], ["_", "_ + _1", "_.mT"]],
]

# Each of these is right about values, and careless about storage, strides or order.
USER_RULES = """
rule double_negation(x):
    match: return -(-x)
    replace: return x
rule times_one(x: Float[...]):
    match: return x * 1
    replace: return x
rule double_transpose(x: T[...]):
    match: return x.mT.mT
    replace: return x + 0
rule sine_and_cosine(x: T[...]):
    match: return cos(x), sin(x)
    replace:
        s, c = unbind(sin(stack([x, x + pi / 2], -1)), -1)
        return c, s
rule turned_twice(f: Chain, x: T[...]):
    match: return f(x.mT).mT
    replace: return f(x)
rule every_atan(xs: [T[*S]]):
    match: return [atan(x) for x in xs]
    replace: return unbind(atan(stack(xs)))
rule one_of_cat(left: [T[B, N, N]], x: T[B, N, N], right: [T[B, N, N]], start: Int, stop: Int):
    match: return cat([*left, x, *right], 1)[:, start:stop]
    require start == len(left) * N and stop == start + N
    replace: return x
rule drops_a_write(dest: T[*S], tmp: T[*S], x: T[*S]):
    match:
        programs.double(tmp, x)
        programs.bend(dest, tmp)
    replace: programs.bend(dest, x * 2)
rule keeps_both_writes(dest: T[*S], total: T[*S], x: T[*S]):
    match:
        programs.gather(total, x)
        programs.bend(dest, total)
    replace: programs.gather_and_bend(dest, total, x)
rule reads_before_the_write(total: T[*S], x: T[*S]):
    match:
        old = cos(total)
        programs.gather(total, x)
        return old - total
    replace:
        old = -cos(total)
        programs.gather(total, x)
        return -(old + total)
rule in_place(x: T[*S], y: T[*S]):
    match:
        x.mul_(4)
        x.sub_(y)
    replace:
        x.mul_(-4)
        x.neg_()
        x.add_(y, alpha=-1)
rule overwrites(x: T[...]):
    match: return asinh(x)
    replace:
        programs.unbend(x)
        return x
"""

DISTURBANCES = [
    *("{new} = {old}.mT", "{new} = {old}[...]", "{new} = {old}.reshape({old}.shape)"),
    *("{new} = {old}.contiguous()", "{new} = {old}.detach()", "{new} = {old}.to({old}.dtype)"),
    *("{old}.mul_(-1)", "{old}[..., :1].add_(1)", "{old}.mT.add_(0.5)", "bump({old})"),
    *("torch.neg({old} * 2, out={old})", "m.mean.add_(1)", "m.w.mul_(0.5)", "m.w[0].zero_()"),
    *("out.append({old})", "out.append({old}.view(-1))", "out.append({old}.sum())"),
    *("out.append({old}.cumsum(-1))", "out.append(torch.rand(2))", "{new} = {old} * {old}.size(0)"),
]
WRITES = re.compile(r"\w_\(|out=|bump|into|asinh")


@torch.library.custom_op("programs::bump", mutates_args=("target",))
def bump(target: torch.Tensor) -> None:
    target.add_(1)


def writer(*names):
    return lambda f: torch.library.custom_op(f"programs::{f.__name__}", f, mutates_args=names)


@writer("dest")
def double(dest: torch.Tensor, x: torch.Tensor) -> None:
    dest.copy_(x * 2)


@writer("dest")
def bend(dest: torch.Tensor, x: torch.Tensor) -> None:
    dest.copy_(x.tanh())


@writer("total")
def gather(total: torch.Tensor, x: torch.Tensor) -> None:
    total.copy_(total + x)


@writer("dest", "total")
def gather_and_bend(dest: torch.Tensor, total: torch.Tensor, x: torch.Tensor) -> None:
    dest.copy_(total.copy_(total + x).tanh())


@writer("x")
def unbend(x: torch.Tensor) -> None:
    x.asinh_()


def into(op, dest, *args):
    op(dest, *args)
    return dest


@dataclass(frozen=True)
class Program:
    text: str
    batch: int = 2
    n: int = 4
    dtype: torch.dtype = torch.float64
    transposed: bool = False  # the first input is not contiguous
    aliased: bool = False  # at run time, but not when traced, two inputs are one tensor
    tracer: str = "export"
    freeze: bool = False
    dynamic: bool = False  # the batch
    user_rules: bool = True
    # These are for `accelerate`, and the last two for its second call.
    axes: int = 9  # so many leading axes of an input may be dynamic
    later: int = 5  # the batch
    grown: bool = False  # other numbers, and samples of other sizes
    samples: tuple[tuple[str, torch.dtype, int], ...] = ()
    """From OpInfo. Of the first, `op0` is the operator and `op0_` its in-place form. `s0_1` is
    leaf 1 of its arguments as an input, and `m.s0_1` as a weight."""

    def __str__(self):
        lines = "".join(f"    {line + chr(10)!r}\n" for line in self.text.splitlines())
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)[1:]]
        rest = "".join(f"    {f.name}={value!r},\n" for f, value in values if value != f.default)
        return f"Program(\n{lines.rstrip()},\n{rest})"

    def leaves(self):
        """A fresh copy of the samples' arguments, by name."""
        return {
            f"s{number}_{at}": opinfo.copied(leaf)
            for number, (name, dtype, index) in enumerate(self.samples)
            for at, leaf in enumerate(opinfo.leaves(opinfo.samples(name, dtype)[index]))
        }

    def arguments(self):
        """The names of the inputs."""
        more = re.findall(r"(?<![\w.])(count|factor|one|s\d+_\d+)\b", self.text)
        return ["x0", "x1", "x2", "hide", *sorted(set(more))]

    def scope(self):
        scope = {"torch": torch, "F": F, "inf": torch.inf, "nan": torch.nan, "n": self.n}
        scope |= {"bump": bump, "into": into, "double": double, "bend": bend, "gather": gather}
        for number, (name, _, _) in enumerate(self.samples):
            scope[f"op{number}"] = opinfo.function(name)
            scope[f"op{number}_"] = opinfo.database()[name].inplace_variant
        return scope

    def module(self, dtype=None):
        scope, names = self.scope(), ", ".join(self.arguments())
        body = "".join(f"    {line}\n" for line in self.text.splitlines())
        exec(f"def forward(m, {names}):\n    out = []\n{body}    return out", scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})().eval()
        draw, n = torch.Generator().manual_seed(1), self.n
        future = torch.ones(n, n, dtype=torch.bool).triu(1)
        shapes = dict(w=(n, n), w2=(n, n), w3=(n, n), b=(n,), g=(n,), mean=(n,), kernel=(n, n, 3))
        tensors = {name: torch.randn(shape, generator=draw) / 2 for name, shape in shapes.items()}
        tensors |= dict(var=torch.rand(n, generator=draw) + 0.5, causal=future * -1e4)
        weights = {name: t.to(self.dtype).to(dtype or self.dtype) for name, t in tensors.items()}
        for name, weight in (weights | self.leaves() | {"future": future}).items():
            if not torch.is_tensor(weight):
                setattr(module, name, weight)
            elif self.tracer == "accelerate" and name in ("w", "b", "kernel", "s0_1", "s1_0"):
                is_float = weight.is_floating_point()
                module.register_parameter(name, torch.nn.Parameter(weight, is_float))
            else:
                module.register_buffer(name, weight)
        return module

    def values(self, batch, dtype=None, traced=False):
        """All that could be an input, by name."""
        draw = torch.Generator().manual_seed(2 + traced)
        shape = batch, self.n, self.n
        xs = [torch.randn(shape, generator=draw).to(self.dtype) for _ in range(3)]
        xs = [x.to(dtype or self.dtype) for x in xs]
        xs[0] = xs[0].mT if self.transposed else xs[0]
        xs[2] = xs[1] if self.aliased and not traced else xs[2]
        found = dict(zip(("x0", "x1", "x2"), xs, strict=True))
        found |= dict(hide=torch.rand(shape, generator=draw) < 0.4, one=torch.tensor(True))
        return found | dict(count=3, factor=0.75) | self.leaves()

    def inputs(self, batch, dtype=None, traced=False, grown=False):
        values = self.values(batch, dtype, traced)
        given = [values[name] for name in self.arguments()]
        return (*given[:4], *(_grown(given[4:]) if grown else given[4:]))


def _grown(values):
    """Each axis that is as long as the first tensor's first gets longer by one."""
    size = next((len(x) for x in values if torch.is_tensor(x) and x.dim()), 0)
    for value in values:
        if type(value) in (int, float):
            value = value + 1 if type(value) is int else value / 2
        for axis in range(value.dim()) if torch.is_tensor(value) and size > 1 else ():
            if value.shape[axis] == size:
                value = torch.cat([value, value.narrow(axis, 0, 1)], axis)
        yield value


# How a sample's tensor, `{}`, reaches its operator with the same values: as it is, with other
# strides, as a part of something larger, or from a fused operator.
ROUTES = [
    *["{}"] * 6,
    *("{}.clone()", "{}.mT.contiguous().mT", "torch.stack([{0}, {0}], -1)[..., 1]", "({} * 1)"),
    *("{}.contiguous(memory_format=torch.channels_last)", "torch.cat([{0}, {0}])[{size} :]"),
]
FUSED_ROUTES = [
    "F.linear({0}, torch.eye({last}, dtype={dtype}))",
    "F.linear({0}.mT, torch.eye({before}, dtype={dtype})).mT",
    "F.conv2d({0}, torch.eye({channels}, dtype={dtype})[..., None, None])",
]
# What becomes of an operator's result. One that is returned is never folded; `* one` hides it.
USES = [*["out.append({} * one)"] * 4, *["out.append({})"] * 2, "out.append({}.flatten()[:2])"]
USES += ["{0}.zero_()", "out.append({0}.add_(one) * one)", "out.append({0} * {0} * one)", ""]
# The weights of a fragment that such a result may stand for.
STAND_INS = {"m.w": "n, n", "m.w2": "n, n", "m.b": "n", "m.g": "n", "m.causal": "n, n"}


class _Writer:
    """Writes a program line by line. It runs each line, and leaves out those that fail."""

    def __init__(self, draw, program, fragments):
        self.draw, self.program, self.lines = draw, program, []
        choices = FRAGMENTS + (FRAGMENTS[:1] * 3 + FOR_USER_RULES) * program.user_rules
        self.fragments = [[*map(draw.choice, draw.choice(choices))] for _ in range(fragments)]
        self.whole, self.every = ["x0", "x1", "x2"], ["x0", "x1", "x2"]
        self.stand_ins = {}
        self.scope = program.scope() | program.values(program.batch)
        self.scope |= {"m": program.module(), "out": []}

    def add(self, line):
        try:
            exec(line, self.scope)
        except Exception:
            return False
        self.lines.append(line)
        return True

    def value(self, text):
        """The name of a new value, or None if it cannot be computed."""
        name = f"v{len(self.lines)}"
        return name if self.add(f"{name} = {text}") else None

    def recent(self, names):
        return names[-1] if self.draw.random() < 0.5 else self.draw.choice(names)

    def weights_to_come(self):
        return [name for name in STAND_INS if name in re.findall(r"m\.\w+", str(self.fragments))]

    def fragment(self):
        draw = self.draw
        names = {letter: self.recent(self.whole) for letter in "abc"}
        names["_"], calm = names["a"], draw.choice([4, 8, 30])
        for number, step in enumerate(self.fragments.pop(), 1):
            text = re.sub(r"(?<![\w.',>])([abc]|_\d?)\b", lambda w: names[w[0]], step)
            text = re.sub(r"m\.\w+", lambda w: self.stand_ins.get(w[0], w[0]), text)
            names["_"] = names[f"_{number}"] = self.value(text) or names["_"]
            self.every.append(names["_"])
            while not draw.randrange(calm + 1):
                self.disturb()
        self.whole += [names["_"]] * self.is_whole(names["_"])

    def disturb(self):
        old, new = self.recent(self.every), f"v{len(self.lines)}"
        line = self.draw.choice(DISTURBANCES).format(old=old, new=new)
        if self.add(line) and line.startswith(f"{new} ="):
            self.every.append(new)
            self.whole += [new] * (old in self.whole)

    def is_whole(self, name):
        value, like = self.scope[name], self.scope["x1"]
        return (value.shape, value.dtype, value.layout) == (like.shape, like.dtype, like.layout)

    def call(self, number, source):
        """Call a sample's operator on `weights`, `inputs`, `results` of fragments or a `mix`."""
        draw, (name, dtype, index) = self.draw, self.program.samples[number]
        sample = opinfo.samples(name, dtype)[index]
        leaves = {f"s{number}_{at}": leaf for at, leaf in enumerate(opinfo.leaves(sample))}
        # Most operators ask something of their arguments, so the last try takes them as they are.
        for is_plain in (False, False, False, True):
            texts = [self.argument(*leaf, source, is_plain) for leaf in leaves.items()]
            op = f"op{number}{'_' * (not is_plain and draw.random() < 0.1)}"
            text = f"{op}({opinfo.written(sample, texts)})"
            if result := self.value(text):
                break
        else:
            return
        results = [result, self.value(text)] if draw.random() < 0.15 else [result]
        for result in filter(None, results):
            if isinstance(held := self.scope[result], list | tuple):
                parts = draw.sample(range(len(held)), min(len(held), 3))
                for part in parts:
                    self.use(self.value(f"{result}[{part}]"), name)
            else:
                self.use(result, name)

    def argument(self, name, leaf, source, is_plain):
        draw = self.draw
        if not torch.is_tensor(leaf):
            if type(leaf) in (int, float) and source != "weights" and draw.random() < 0.08:
                return name
            is_literal = leaf is None or type(leaf) in (bool, int, float, complex, str, torch.dtype)
            return repr(leaf) if is_literal else f"m.{name}"
        source = draw.choice(["weights", "inputs", "results"]) if source == "mix" else source
        given = f"m.{name}" if source == "weights" else name
        if is_plain or leaf.layout is not torch.strided:
            return given
        routes = ROUTES
        if source == "results" and leaf.is_floating_point():
            earlier = self.recent(self.every)
            part = f"{earlier}.flatten().repeat({leaf.numel() // 8 + 1})[: {leaf.numel()}]"
            routes = [*FUSED_ROUTES, *[earlier] * 3, f"{earlier}.mT", f"{earlier}[-1]"]
            routes += [f"{part}.view({tuple(leaf.shape)}).to({leaf.dtype})"] * 2
        *_, channels, before, last = (1, 1, 1, *leaf.shape)
        sizes = dict(size=(*leaf.shape, 1)[0], channels=channels, before=before, last=last)
        return draw.choice(routes).format(given, dtype=leaf.dtype, **sizes)

    def use(self, result, operator):
        draw, held = self.draw, self.scope[result]
        if not torch.is_tensor(held):
            self.add(f"out.append({result})")
            return
        if operator in opinfo.UNDEFINED and not self.add(f"{result}.fill_(1)"):
            return
        if (line := draw.choice(USES)) and not self.add(line.format(result)):
            self.add(f"out.append({result})")
        if self.is_whole(result):
            self.whole.append(result)
            self.every.append(result)
        elif held.numel() and draw.random() < 0.5 and (wanted := self.weights_to_come()):
            weight, n = draw.choice(wanted), self.program.n
            flat = f"{result}.flatten().repeat({n * n // held.numel() + 1})"
            shape = STAND_INS[weight]
            part = f"{flat}[: {shape.replace(',', ' *')}].view({shape}).to({self.program.dtype})"
            # Kept small, since no tolerance suits a softmax of huge scores.
            self.stand_ins[weight] = self.value(f"{part}.nan_to_num().clamp(-2, 2)") or weight


def _sample(draw, name, dtype):
    supported = sorted(opinfo.database()[name].supported_dtypes("cpu"), key=str)
    usual = [dtype, torch.float32, torch.int64, torch.complex64, *supported]
    if draw.random() < 0.15:
        usual.insert(0, draw.choice([torch.int64, torch.bool, torch.complex64, torch.uint8]))
    dtype = next(dtype for dtype in usual if dtype in supported)
    samples = opinfo.samples(name, dtype)
    # Many samples are empty or have one element, and would hide most faults.
    sizes = [[x.numel() for x in opinfo.leaves(s) if torch.is_tensor(x)] for s in samples]
    weights = [1 if min(some, default=2) < 1 or max(some, default=2) < 2 else 6 for some in sizes]
    return name, dtype, draw.choices(range(len(samples)), weights)[0]


def generate(seed, accelerated):
    """The program with this number. Programs take the operators in turn: in the first of every five
    rounds on frozen weights, in the second on inputs, and then on anything."""
    draw, names = random.Random(f"{seed} {accelerated}"), list(opinfo.database())
    random.Random(0).shuffle(names)  # so that a short run meets all kinds
    turn, name = seed // len(names), names[seed % len(names)]
    source = ("weights", "inputs", "results", "mix", "results")[turn % 5]
    dtypes = [torch.float64, *[torch.float32 if accelerated else torch.float64] * 3]
    dtype = draw.choice([*dtypes, torch.float32, torch.float32, torch.bfloat16, torch.float16])
    tracers = [*["aten", "pre_dispatch"] * 17, *["export"] * 5, *["core"] * 2]
    tracer = "accelerate" if accelerated else draw.choice(tracers)
    # Symbolic sizes take most of the time, so a program has few. Samples that are inputs add some.
    dynamic = tracer in ("export", "core", "accelerate") and draw.random() < (
        0.25 if accelerated else 0.5
    )
    chosen = [name, *[draw.choice(names)] * (draw.random() < (0.05 if accelerated else 0.3))]
    program = Program(
        text="",
        batch=3 if dynamic else draw.choice([2, 2, 2, 3, 4, 1, 1, 0]),
        n=draw.choice([*[4] * (12 if accelerated else 4), 2, 2, 1, 0]),
        dtype=dtype,
        transposed=draw.random() < 0.4,
        aliased=tracer != "core" and draw.random() < (0.05 if accelerated else 0.5),
        tracer=tracer,
        freeze=source == "weights" or draw.random() < 0.5,
        dynamic=dynamic,
        user_rules=not accelerated or draw.random() < 0.1,
        axes=draw.choice([*[1] * 8, 2, 9]) if accelerated else 9,
        later=draw.choice([*[5] * 18, 4, 1]) if accelerated and dynamic else 5,
        # PyTorch's own `lu_unpack` corrupts memory if its two operands' batches differ.
        grown=accelerated and draw.random() < 0.2 and "lu_unpack" not in chosen,
        samples=tuple(_sample(draw, name, dtype) for name in chosen),
    )
    fragments = draw.choice([*[1] * 19, 2] if accelerated else [1, 2, 3])
    steps = [*enumerate([source, "mix"][: len(chosen)])]
    steps += [None] * (1 if dtype.itemsize == 2 else fragments)
    draw.shuffle(steps)
    if source == "results" and steps[0]:
        steps.reverse()
    with torch.no_grad():
        torch.default_generator.manual_seed(0)
        writer = _Writer(draw, program, steps.count(None))
        for step in steps:
            writer.call(*step) if step else writer.fragment()
    last = dict.fromkeys([writer.whole[-1], writer.every[-1]])
    lines = [*writer.lines, *(f"out.append({name})" for name in last)]
    return dataclasses.replace(program, text="\n".join(lines))
