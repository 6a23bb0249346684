"""Slow, obviously right versions of what the package computes. They share no code with it."""

import copy

import numpy as np
import torch
from torch import nn


def gpm_basis(tasks, threshold):
    """GPM's memory after these row matrices, by NumPy's SVD."""
    basis = np.zeros((tasks[0].shape[1], 0))
    for rows in tasks:
        rows = np.asarray(rows, dtype=np.float64)
        residual = rows - rows @ basis @ basis.T
        _, values, vectors = np.linalg.svd(residual, full_matrices=False)
        total = (rows**2).sum()
        held, count = total - (values**2).sum(), 0
        while held < threshold * total:
            held += values[count] ** 2
            count += 1
        basis = np.hstack([basis, vectors[:count].T])
    return basis


def span(basis):
    basis = np.asarray(basis, dtype=np.float64)
    return basis @ basis.T


def row_space(rows, cutoff=1e-6):
    _, values, vectors = np.linalg.svd(np.asarray(rows, dtype=np.float64), full_matrices=False)
    return vectors[values > cutoff * values[0]].T


def convolution_rows(layer, x):
    """The patches of each group, read off by giving the layer one-hot kernels."""
    probe = copy.deepcopy(layer)
    probe.bias = None
    per_group, columns = layer.out_channels // layer.groups, []
    for column in range(layer.weight[0].numel()):
        kernel = torch.zeros_like(layer.weight)
        kernel.flatten(1)[:, column] = 1
        probe.weight = nn.Parameter(kernel)
        columns.append(probe(x)[:, ::per_group].detach().transpose(0, 1).flatten(1))
    return torch.stack(columns, dim=2).squeeze(0)


def finite_difference(function, x, direction, step=1e-6):
    with torch.no_grad():
        return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def input_jacobian(forward, x):
    """[class, sample, ...]: valid because samples do not interact."""
    return torch.autograd.functional.jacobian(lambda z: forward(z).sum(0), x)


def linear_robust_mask(layer, x, y, eps, norm="linf"):
    """Exactly which samples a linear model keeps right, away from the bounds of the pixels."""
    with torch.no_grad():
        logits = layer(x.flatten(1))
        margins = logits.gather(1, y[:, None]) - logits
        gaps = layer.weight[y][:, None] - layer.weight
        dual = gaps.norm(p={"linf": 1, "l2": 2, "l1": torch.inf}[norm], dim=2)
        return (margins - eps * dual).scatter(1, y[:, None], 1.0).amin(1) > 0


def owm_recursion(rows, alpha):
    """Zeng et al.'s rank-one update, one input at a time."""
    projector = np.eye(rows.shape[1])
    for row in np.asarray(rows, dtype=np.float64):
        gain = projector @ row
        projector -= np.outer(gain, gain) / (alpha + row @ gain)
    return projector


def true_logit_gradients(forward, parameters, x, y):
    rows = []
    for sample, label in zip(x, y, strict=True):
        parts = torch.autograd.grad(forward(sample[None])[0, label], parameters)
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows)


def igr_loss(model, x, y, weight, squared=True):
    """One sample at a time."""
    losses = []
    for sample, label in zip(x, y, strict=True):
        sample = sample[None].clone().requires_grad_()
        loss = nn.functional.cross_entropy(model(sample), label[None])
        (gradient,) = torch.autograd.grad(loss, sample, create_graph=True)
        losses.append(loss + weight * gradient.norm() ** (2 if squared else 1))
    return torch.stack(losses).mean()
