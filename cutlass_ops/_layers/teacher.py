"""The divergence of a chunk's logits from a teacher's, and its gradient as terms.

Both heads' sums are float32. Near agreement, 16 bits would lose their difference.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import native
from .._ops.prologue import wide
from .chunk import Chunk, Terms, empty_terms, picked_rows
from .logits import LEAST_LOG, Objective, few_rows_at_a_time


class Divergence(NamedTuple):
    scale: float
    cap: float
    teacher_scale: float
    teacher_cap: float
    beta: float

    def in_steps(self, sums: Tensor, teacher_sums: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss and entropy, which autograd can follow, and the gradient of its sums."""
        student = Objective(0, self.scale, self.cap, 0)
        teacher = Objective(0, self.teacher_scale, self.teacher_cap, 0)
        logits, beta = student.logits_of(sums.double()), self.beta
        log_s, log_t = (
            own.log_softmax(1).clamp_min(LEAST_LOG**3)
            for own in (logits, teacher.logits_of(teacher_sums.double()))
        )
        s, t = log_s.exp(), log_t.exp()
        if beta == 0:
            pull, loss = s - t, t * (log_t - log_s)
        elif beta == 1:
            pull = loss = s * (log_s - log_t)
        else:
            log_m = torch.stack([log_s + math.log1p(-beta), log_t + math.log(beta)]).logsumexp(0)
            pull = (1 - beta) * s * (log_s - log_m)
            loss = pull + beta * t * (log_t - log_m)
        total = loss.sum(1)
        if beta in (0, 1):
            # One side has a word that the other rules out.
            has, lacks = (s, log_t) if beta else (t, log_s)
            total = total.masked_fill(((has > 0) & (lacks == LEAST_LOG**3)).any(1), math.inf)
        # Rounding may leave it under 0, where a clamp would stop its derivatives.
        values = torch.stack([total - total.detach().clamp_max(0), -(s * log_s).sum(1)])
        grad = (pull - s * pull.sum(1, keepdim=True)) * student.slope_at(logits)
        return values.to(wide(sums)), grad


def divergence_terms(
    chunk: Chunk, head: Sequence[Any], others: Sequence[Any], objective: Sequence[float],
    row_grads: Tensor | None, stores: bool,
) -> Terms:  # fmt: skip
    """`others` are the teacher's x, weight and bias."""
    x, vocabulary = head[0], len(head[1])
    is_fused = x.element_size() == 2 and others[0].element_size() <= 4 and x.is_cuda and len(x)
    chunk = chunk if is_fused else chunk._replace(bound=None)
    student = chunk.wide_logits(*head)
    teacher = chunk.wide_logits(picked_rows(others[0], chunk.order), *others[1:])
    padded = empty_terms(x, vocabulary) if stores else None
    if is_fused:
        values = native.diverge(student, teacher, objective, chunk.bound, row_grads, padded)
    else:
        values = student.new_empty(2, len(x))
        for rows in few_rows_at_a_time(student):
            values[:, rows], grad = Divergence(*objective).in_steps(student[rows], teacher[rows])
            if padded is not None:
                padded[rows, :vocabulary] = grad * (
                    1 if row_grads is None else row_grads[rows, None]
                )
    return Terms(values, padded, torch.ones_like(values[0]))
