"""Plain torch implementations of the published formulas that torch.optim lacks, for use with fp64 tensors."""

import math

import torch


class ReferenceOptimizer(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, self.DEFAULTS | settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.state[p]["step"] = self.state[p].get("step", 0) + 1
                    self.update(p, p.grad, self.state[p], **{key: group[key] for key in self.DEFAULTS})


def compute_adam_direction(g, state, betas, eps, bias_correction=True, grad_averaging=True):
    (b1, b2), t = betas, state["step"]
    state["exp_avg"] = m = b1 * state.get("exp_avg", 0) + (1 - b1 if grad_averaging else 1) * g
    state["exp_avg_sq"] = v = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g * g
    c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
    return m / c1 / ((v / c2).sqrt() + eps)


class Adam(ReferenceOptimizer):
    DEFAULTS = dict(
        lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, adam_w_mode=True, bias_correction=True, max_unorm=0
    )

    def update(self, p, g, state, lr, betas, eps, weight_decay, adam_w_mode, bias_correction, max_unorm):
        u = compute_adam_direction(g if adam_w_mode else g + weight_decay * p, state, betas, eps, bias_correction)
        if max_unorm and p.any():
            u = u * min(1, max_unorm * p.norm() / u.norm())
        p -= lr * (u + weight_decay * p if adam_w_mode else u)


class Lion(ReferenceOptimizer):
    DEFAULTS = dict(lr=1e-4, betas=(0.9, 0.99), weight_decay=0)

    def update(self, p, g, state, lr, betas, weight_decay):
        m = state.get("exp_avg", 0)
        p -= lr * ((betas[0] * m + (1 - betas[0]) * g).sign() + weight_decay * p)
        state["exp_avg"] = betas[1] * m + (1 - betas[1]) * g


class Lamb(ReferenceOptimizer):
    DEFAULTS = dict(
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        adam_w_mode=True,
        bias_correction=True,
        grad_averaging=True,
        use_nvlamb=True,
    )

    def update(
        self, p, g, state, lr, betas, eps, weight_decay, adam_w_mode, bias_correction, grad_averaging, use_nvlamb
    ):
        u = compute_adam_direction(
            g if adam_w_mode else g + weight_decay * p, state, betas, eps, bias_correction, grad_averaging
        )
        u = u + weight_decay * p if adam_w_mode else u
        uses_trust_ratio = (use_nvlamb or weight_decay) and p.norm() > 0 and u.norm() > 0
        p -= lr * (p.norm() / u.norm() if uses_trust_ratio else 1) * u


class Lars(ReferenceOptimizer):
    DEFAULTS = dict(lr=1.0, momentum=0.9, dampening=0, weight_decay=0, nesterov=False, trust_coefficient=1e-3, eps=1e-8)

    def update(self, p, g, state, lr, momentum, dampening, weight_decay, nesterov, trust_coefficient, eps):
        d = g + weight_decay * p
        if trust_coefficient and p.norm() > 0 and g.norm() > 0:
            d = d * trust_coefficient * p.norm() / (g.norm() + weight_decay * p.norm() + eps)
        if momentum:
            old = state.get("momentum_buffer")
            state["momentum_buffer"] = m = d if old is None else momentum * old + (1 - dampening) * d
            d = d + momentum * m if nesterov else m
        p -= lr * d


class NovoGrad(ReferenceOptimizer):
    DEFAULTS = dict(
        lr=1e-3,
        betas=(0.95, 0.98),
        eps=1e-8,
        weight_decay=0,
        bias_correction=False,
        reg_inside_moment=True,
        grad_averaging=False,
        norm_type=2,
        init_zero=False,
    )

    def update(
        self,
        p,
        g,
        state,
        lr,
        betas,
        eps,
        weight_decay,
        bias_correction,
        reg_inside_moment,
        grad_averaging,
        norm_type,
        init_zero,
    ):
        (b1, b2), t = betas, state["step"]
        grad_norm = g.square().sum() if norm_type == 2 else g.abs().max()
        state["v"] = v = b2 * state.get("v", 0 if init_zero else grad_norm) + (1 - b2) * grad_norm
        c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
        divisor = (v.sqrt() if norm_type == 2 else v) / c2**0.5 + eps
        moment_input = g / divisor + weight_decay * p if reg_inside_moment else g
        state["exp_avg"] = m = b1 * state.get("exp_avg", 0) + (1 - b1 if grad_averaging else 1) * moment_input
        p -= lr * (m / c1 if reg_inside_moment else m / c1 / divisor + weight_decay * p)


class AdEMAMix(ReferenceOptimizer):
    DEFAULTS = dict(
        lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=5.0, t_alpha=None, t_beta3=None, eps=1e-8, weight_decay=1e-2
    )

    def update(self, p, g, state, lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay):
        (b1, b2, b3), t = betas, state["step"]
        if t_alpha and t < t_alpha:
            alpha *= t / t_alpha
        if t_beta3 and t < t_beta3:
            start, end = math.log(b1), math.log(b3)
            b3 = math.exp(start * end / (end + (start - end) * t / t_beta3))
        fast = compute_adam_direction(g, state, (b1, b2), eps)
        state["exp_avg_slow"] = slow = b3 * state.get("exp_avg_slow", 0) + (1 - b3) * g
        p -= lr * (fast + alpha * slow / ((state["exp_avg_sq"] / (1 - b2**t)).sqrt() + eps) + weight_decay * p)


class StableAdamW(ReferenceOptimizer):
    DEFAULTS = dict(lr=1e-3, betas=(0.9, 0.99), weight_decay=1e-2, eps=1e-6, decouple_lr=False, max_lr=None)

    def update(self, p, g, state, lr, betas, weight_decay, eps, decouple_lr, max_lr):
        u = compute_adam_direction(g, state, betas, eps)
        v = state["exp_avg_sq"] / (1 - betas[1] ** state["step"])
        lr /= max(1, float((g * g / v.clamp(min=eps**2)).mean().sqrt()))
        p *= 1 - weight_decay * (lr / max_lr if decouple_lr else lr)
        p -= lr * u


class AdamWScheduleFree(ReferenceOptimizer):
    """Stores all three sequences of the paper: x, y and z."""

    DEFAULTS = dict(lr=0.0025, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, warmup_steps=0, r=0.0, weight_lr_power=2.0)

    def update(self, p, g, state, lr, betas, eps, weight_decay, warmup_steps, r, weight_lr_power):
        t = state["step"]
        lr *= min(1, t / warmup_steps) if warmup_steps else 1
        state["lr_max"] = max(state.get("lr_max", 0), lr)
        weight = t**r * state["lr_max"] ** weight_lr_power
        state["weight_sum"] = total = state.get("weight_sum", 0) + weight
        u = compute_adam_direction(g, state, (0, betas[1]), eps)
        state["z"] = z = state.get("z", p) - lr * (u + weight_decay * p)
        state["x"] = x = state.get("x", p).lerp(z, weight / total if total else 0)
        p.copy_(z.lerp(x, betas[0]))

    def train(self):
        for group in self.param_groups:
            for p in filter(self.state.get, group["params"]):
                p.data.copy_(self.state[p]["z"].lerp(self.state[p]["x"], group["betas"][0]))

    def eval(self):
        for p, state in self.state.items():
            p.data.copy_(state["x"])


class Adafactor(ReferenceOptimizer):
    DEFAULTS = dict(
        lr=None, eps=(1e-30, 1e-3), clip_threshold=1.0, decay_rate=-0.8, beta1=None, weight_decay=0.0,
        scale_parameter=True, relative_step=True, warmup_init=False,
    )  # fmt: skip

    def update(
        self, p, g, state, lr, eps, clip_threshold, decay_rate, beta1, weight_decay, scale_parameter, relative_step,
        warmup_init,
    ):  # fmt: skip
        t, squares = state["step"], g * g + eps[0]

        def update_average(name, value, beta=1 - t**decay_rate):
            state[name] = beta * state.get(name, 0) + (1 - beta) * value
            return state[name]

        if p.dim() >= 2:
            rows, columns = (
                update_average("rows", squares.sum(-1, True)),
                update_average("columns", squares.sum(-2, True)),
            )
            u = g / (rows / rows.sum(-2, True)).sqrt() / columns.sqrt()
        else:
            u = g / update_average("v", squares).sqrt()
        lr = min(1e-6 * t if warmup_init else 1e-2, t**-0.5) if relative_step else lr
        lr *= max(eps[1], float(p.square().mean().sqrt())) if scale_parameter else 1
        u = lr * u / max(1, float(u.square().mean().sqrt()) / clip_threshold)
        p -= lr * weight_decay * p + (u if beta1 is None else update_average("m", u, beta1))


class CAME(ReferenceOptimizer):
    DEFAULTS = dict(lr=None, eps=(1e-30, 1e-16), clip_threshold=1.0, betas=(0.9, 0.999, 0.9999), weight_decay=0.0)

    def update(self, p, g, state, lr, eps, clip_threshold, betas, weight_decay):
        def update_average(name, value, beta):
            state[name] = beta * state.get(name, 0) + (1 - beta) * value
            return state[name]

        def estimate_root(name, squares, beta):
            rows = update_average(f"{name}_row", squares.mean(-1, True), beta)
            columns = update_average(f"{name}_col", squares.mean(-2, True), beta)
            return (rows / rows.mean(-2, True)).sqrt() * columns.sqrt()

        state["RMS"], squares = p.square().mean().sqrt(), g * g + eps[0]
        if p.dim() >= 2:
            u = g / estimate_root("exp_avg_sq", squares, betas[1])
        else:
            u = g / update_average("exp_avg_sq", squares, betas[1]).sqrt()
        u = u / max(1, float(u.square().mean().sqrt()) / clip_threshold)
        m = update_average("exp_avg", u, betas[0])
        direction = m / estimate_root("exp_avg_res", (u - m) ** 2 + eps[1], betas[2]) if p.dim() >= 2 else m
        p -= lr * (direction + weight_decay * p)


class SparseAdam(torch.optim.SparseAdam):
    """torch's class, on the nonzero elements of dense gradients."""

    def step(self):
        grads = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        for p, grad in grads.items():
            p.grad = grad.to_sparse()
        super().step()
        for p, grad in grads.items():
            p.grad = grad


class Prodigy(torch.optim.Optimizer):
    """All groups use the settings of the first."""

    DEFAULTS = dict(
        lr=1.0, betas=(0.9, 0.999), beta3=None, eps=1e-8, weight_decay=0, decouple=True, use_bias_correction=False,
        safeguard_warmup=False, d0=1e-6, d_coef=1.0, growth_rate=math.inf,
    )  # fmt: skip

    def __init__(self, params, **settings):
        super().__init__(params, self.DEFAULTS | settings)
        self.d = self.d_max = self.defaults["d0"]
        self.numerator = self.count = 0

    @torch.no_grad()
    def step(self):
        params = [p for group in self.param_groups for p in group["params"]]
        self.update(params, **{key: self.param_groups[0][key] for key in self.DEFAULTS})

    def update(
        self, params, lr, betas, beta3, eps, weight_decay, decouple, use_bias_correction, safeguard_warmup, d0, d_coef,
        growth_rate,
    ):  # fmt: skip
        if not lr:
            return
        self.count += 1
        (b1, b2), b3, d, t = betas, beta3 or betas[1] ** 0.5, self.d, self.count
        rate = lr * d * ((1 - b2**t) ** 0.5 / (1 - b1**t) if use_bias_correction else 1)
        self.numerator *= b3
        for p in params:
            state, g = self.state[p], p.grad if decouple else p.grad + weight_decay * p
            state["m"] = b1 * state.get("m", 0) + (1 - b1) * d * g
            state["v"] = b2 * state.get("v", 0) + (1 - b2) * d * d * g * g
            state["s"] = b3 * state.get("s", 0) + d * (d if safeguard_warmup else rate) * g
            self.numerator += d * rate * float((g * (state.setdefault("start", p.clone()) - p)).sum())
        estimate = d_coef * self.numerator / sum(float(self.state[p]["s"].abs().sum()) for p in params)
        self.d_max = max(self.d_max, estimate)
        self.d = self.d_max if d == d0 else min(self.d_max, d * growth_rate)
        for p in params:
            p *= 1 - rate * weight_decay * decouple
            m = self.state[p]["m"] * (1 if b1 else self.d / d)
            p -= rate * m / (self.state[p]["v"].sqrt() + self.d * eps)


class DecoupledDecay:
    """Wraps a torch.optim class, and applies decoupled weight decay before each step."""

    def __init__(self, optimizer_class, params, weight_decay, **settings):
        self.inner, self.weight_decay = optimizer_class(params, **settings), weight_decay
        self.param_groups, self.state = self.inner.param_groups, self.inner.state

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p *= 1 - group["lr"] * self.weight_decay
        self.inner.step()


class Adopt(ReferenceOptimizer):
    DEFAULTS = dict(lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333)

    def update(self, p, g, state, lr, betas, eps, clip_exp):
        if state["step"] == 1:
            state["m"], state["v"] = 0, g * g
            return
        limit = (state["step"] - 1) ** clip_exp
        state["m"] = betas[0] * state["m"] + (1 - betas[0]) * (g / state["v"].sqrt().clamp(eps)).clamp(-limit, limit)
        p -= lr * state["m"]
        state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
