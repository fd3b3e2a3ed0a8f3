"""Random whole programs: fragments that fuse or nearly do, with views and writes among them.

Every main value has the shape [batch, n, n], so that no mixed-up axis shows in a shape.
"""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

# A fragment is a list of steps, and a step is a choice of texts. `a`, `b` and `c` are earlier
# values, `_` is the step before, and `_2` is the fragment's second step.
SCALE = [
    "_ * 0.5",
    "_ / 3",
    "_.mul_(0.7)",
    "_ * -0.4",
    "_",
    "_ * _.new_tensor(0.6)",
    "_ * m.g[:, None]",
]
MASK = [
    *("_", "_ + c", "c + _", "_.add_(c)", "torch.add(_, c, alpha=-2)", "_ - m.g", "_ + m.causal"),
    *("_.masked_fill(hide, -inf)", "_.masked_fill_(hide, -1e4)", "torch.where(hide, _, -30.0)"),
    *("_.masked_fill(m.future, -inf)", "_ + hide", "_.clamp(-1, 1)", "_.tanh() * 2", "_ / 2"),
    *("_.masked_fill(hide.expand_as(_), -9.0)", "_.unsqueeze(0).add(c).squeeze(0)"),
]
SOFTMAX = [*["_.softmax(-1)"] * 4, "_.softmax(1)", "F.dropout(_.softmax(2), 0.3, training=False)"]
SOFTMAX += ["F.dropout(_.softmax(-1), 0.3)", "_.double().softmax(-1).to(a.dtype)"]
LINEAR = ["F.linear(a, m.w, m.b)", "F.linear(a, m.w)", "a @ m.w + m.b", "a @ m.w2.T"]
LINEAR += ["torch.addmm(m.b, a.flatten(0, 1), m.w).view(a.shape)", "a @ b"]
ACTIVATION = ["_.relu()", "_.relu_()", "F.gelu(_)", "F.silu(_)", "_ * _.sigmoid()", "_", "_.cos()"]
RESIDUAL = ["_ + b", "b + _", "_.add_(b)", "b.add_(_)", "_", "_ - b", "_ * b", "_ + m.g"]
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
    # These are for USER_RULES.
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
    dynamic: bool = False

    def module(self, dtype=None):
        scope = {"torch": torch, "F": F, "inf": torch.inf, "n": self.n}
        scope |= {"bump": bump, "into": into, "double": double, "bend": bend, "gather": gather}
        body = "".join(f"    {line}\n" for line in self.text.splitlines())
        exec(f"def forward(m, x0, x1, x2, hide):\n    out = []\n{body}    return out", scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})().eval()
        draw, n = torch.Generator().manual_seed(1), self.n
        future = torch.ones(n, n, dtype=torch.bool).triu(1)
        shapes = dict(w=(n, n), w2=(n, n), w3=(n, n), b=(n,), g=(n,), mean=(n,), kernel=(n, n, 3))
        tensors = {name: torch.randn(shape, generator=draw) / 2 for name, shape in shapes.items()}
        tensors |= dict(var=torch.rand(n, generator=draw) + 0.5, causal=future * -1e4)
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor.to(self.dtype).to(dtype or self.dtype))
        module.register_buffer("future", future)
        return module

    def inputs(self, batch, dtype=None, traced=False):
        draw = torch.Generator().manual_seed(2 + traced)
        shape = batch, self.n, self.n
        xs = [torch.randn(shape, generator=draw).to(self.dtype) for _ in range(3)]
        xs = [x.to(dtype or self.dtype) for x in xs]
        xs[0] = xs[0].mT if self.transposed else xs[0]
        xs[2] = xs[1] if self.aliased and not traced else xs[2]
        return (*xs, torch.rand(shape, generator=draw) < 0.4)


@st.composite
def texts(draw, fragments):
    lines, whole, every = [], ["x0", "x1", "x2"], ["x0", "x1", "x2"]
    calm = draw(st.sampled_from([4, 8, 30]))
    for _ in range(draw(st.integers(1, fragments))):
        names = {letter: draw(st.sampled_from(whole[::-1])) for letter in "abc"}
        for number, step in enumerate(draw(st.sampled_from(FRAGMENTS[:1] * 3 + FRAGMENTS)), 1):
            text = draw(st.sampled_from(step))
            text = re.sub(r"(?<![\w.',>])([abc]|_\d?)\b", lambda w, n=names: n[w[0]], text)
            names["_"] = names[f"_{number}"] = f"v{len(lines)}"
            lines.append(f"{names['_']} = {text}")
            every.append(names["_"])
            while draw(st.integers(0, calm)) == calm:
                old, new = draw(st.sampled_from(every[::-1])), f"v{len(lines)}"
                lines.append(draw(st.sampled_from(DISTURBANCES)).format(old=old, new=new))
                if lines[-1].startswith(f"{new} ="):
                    every.append(new)
                    whole += [new] if old in whole else []
        whole.append(names["_"])
    return "\n".join([*lines, f"out.append({names['_']})"])


@st.composite
def programs(draw):
    dtype = draw(
        st.sampled_from([torch.float64] * 4 + [torch.float32] * 2 + [torch.bfloat16, torch.float16])
    )
    tracer = draw(st.sampled_from([*["aten", "pre_dispatch"] * 17, *["export"] * 5, *["core"] * 2]))
    dynamic = tracer in ("export", "core") and draw(st.booleans())
    return Program(
        text=draw(texts(3 if dtype.itemsize > 2 else 1)),
        batch=3 if dynamic else draw(st.sampled_from([2, 2, 2, 3, 4, 1, 1, 0])),
        n=draw(st.sampled_from([4, 4, 4, 4, 2, 2, 1, 0])),
        dtype=dtype,
        transposed=draw(st.booleans()),
        aliased=tracer != "core" and draw(st.booleans()),
        tracer=tracer,
        freeze=draw(st.booleans()),
        dynamic=dynamic,
    )
