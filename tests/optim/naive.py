"""The optimizers' arithmetic, one block or tile at a time in float64. It shares no code with the library."""

import itertools
import math

import torch


def blockwise(method, weight, grads, merged_shape, max_preconditioner_dim, **options):
    side = max_preconditioner_dim
    result = weight.reshape(merged_shape).clone()
    for corner in itertools.product(*(range(0, size, side) for size in merged_shape)):
        box = tuple(slice(start, start + side) for start in corner)
        result[box] = method(result[box], [grad.reshape(merged_shape)[box] for grad in grads], **options)
    return result.view(weight.shape)


def unfold(tensor, dim):
    return tensor.movedim(dim, 0).reshape(tensor.shape[dim], -1)


def multiply(tensor, matrices):
    """Multiplies the tensor by each matrix along its dimension."""
    for dim, matrix in enumerate(matrices):
        tensor = torch.tensordot(matrix, tensor, dims=([1], [dim])).movedim(0, dim)
    return tensor


def average_factors(factors, grad, decay):
    return [decay * f + (1 - decay) * unfold(grad, i) @ unfold(grad, i).T for i, f in enumerate(factors)]


def shampoo(weight, grads, lr, betas, eps, weight_decay, precondition_frequency, start_preconditioning_step):
    """With Adam grafting at its defaults."""
    (b1, b2), start = betas, start_preconditioning_step
    momentum, squares, factors = 0, 0, [0] * weight.ndim
    for t, grad in enumerate(grads, start=1):
        factors = average_factors(factors, grad, b2)
        if t == start or (t > start and t % precondition_frequency == 0):
            roots = []
            for factor in factors:
                values, vectors = torch.linalg.eigh(factor / (1 - b2**t))
                values = values - min(values.min(), 0) + eps
                roots.append(vectors @ torch.diag(values ** (-1 / (2 * weight.ndim))) @ vectors.T)
        momentum = b1 * momentum + (1 - b1) * grad
        squares = 0.99 * squares + 0.01 * grad**2
        direction = momentum / (1 - b1**t) / ((squares / (1 - 0.99**t)).sqrt() + 1e-8)
        if t >= start:
            preconditioned = multiply(momentum, roots)
            direction = preconditioned * direction.norm() / preconditioned.norm()
        weight = weight - lr * (direction + weight_decay * weight)
    return weight


def soap(weight, grads, lr, betas, eps, weight_decay, precondition_frequency):
    """The momentum stays in the weight's own coordinates, as in the paper."""
    b1, b2 = betas
    momentum, squares, factors = 0, 0, [0] * weight.ndim
    identities = bases = [torch.eye(side, dtype=weight.dtype) for side in weight.shape]
    for t, grad in enumerate(grads, start=1):
        factors = average_factors(factors, grad, b2)
        into_basis = [basis.T for basis in bases]
        momentum = b1 * momentum + (1 - b1) * grad
        squares = b2 * squares + (1 - b2) * multiply(grad, into_basis) ** 2
        direction = multiply(momentum / (1 - b1**t), into_basis) / ((squares / (1 - b2**t)).sqrt() + eps)
        weight = weight - lr * (multiply(direction, bases) + weight_decay * weight)
        if t % precondition_frequency == 0:
            shifted = [f + 1e-4 * f.trace() * eye for f, eye in zip(factors, identities, strict=True)]
            old, bases = bases, [torch.linalg.qr(f @ q).Q for f, q in zip(shifted, bases, strict=True)]
            squares = multiply(squares, [(q.T @ p) ** 2 for p, q in zip(old, bases, strict=True)])
            for dim, (factor, basis) in enumerate(zip(factors, bases, strict=True)):
                floor = 1e-6 * squares.sum()
                scales = (torch.diag(basis.T @ factor @ basis) + floor) / (
                    unfold(squares, dim).sum(1) + floor
                )
                squares = (squares.movedim(dim, -1) * scales).movedim(-1, dim)
    return weight


def dct_matrix(size):
    rows = [[math.cos(math.pi * k * (2 * n + 1) / (2 * size)) for n in range(size)] for k in range(size)]
    return torch.nn.functional.normalize(torch.tensor(rows, dtype=torch.float64))


def demo(weight, grads, tile, lr, weight_decay, compression_decay, compression_topk):
    """`grads[step][replica]` may be None. The residuals stay in the weight's own coordinates."""
    rows, columns = unfold(torch.atleast_2d(weight), 0).shape
    corners = list(itertools.product(range(0, rows, tile[0]), range(0, columns, tile[1])))
    padded = (corners[-1][0] + tile[0], corners[-1][1] + tile[1])
    residuals = torch.zeros(len(grads[0]), *padded, dtype=torch.float64)
    left, right = map(dct_matrix, tile)
    for step in grads:
        senders = [(residuals[replica], grad) for replica, grad in enumerate(step) if grad is not None]
        if not senders:
            continue
        for residual, grad in senders:
            residual *= compression_decay
            residual[:rows, :columns] += lr * grad.reshape(rows, columns)
        direction = torch.zeros(padded, dtype=torch.float64)
        for top, start in corners:
            box = (slice(top, top + tile[0]), slice(start, start + tile[1]))
            sums, counts = 0, 0
            for residual, _ in senders:
                spectrum = left @ residual[box] @ right.T
                kept = spectrum.abs() >= spectrum.abs().flatten().sort().values[-compression_topk:][0]
                residual[box] -= left.T @ (spectrum * kept) @ right
                sums, counts = sums + spectrum * kept, counts + kept.int()
            direction[box] = left.T @ (sums / counts.clamp(min=1)) @ right
        weight = weight * (1 - lr * weight_decay) - lr * direction[:rows, :columns].sign().reshape(
            weight.shape
        )
    return weight
