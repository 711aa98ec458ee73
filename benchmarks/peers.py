"""What people run without pyccr: the usual eager code, and the best eager code that we could write."""

import torch
import torch.nn.functional as F


def _per_sample(x, low, high):
    return torch.randint(low, high, (len(x), 1, 1), device=x.device)


def usual_flip_and_shift(x):
    """Masked flip, then padding and advanced indexing."""
    n, _, height, width = x.shape
    pad_y, pad_x = height // 8, width // 8
    x = torch.where(torch.rand(n, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)
    padded = F.pad(x, (pad_x, pad_x, pad_y, pad_y), mode="reflect").permute(0, 2, 3, 1).contiguous()
    rows = torch.arange(height, device=x.device)[:, None] + _per_sample(x, 0, 2 * pad_y + 1)
    columns = torch.arange(width, device=x.device) + _per_sample(x, 0, 2 * pad_x + 1)
    return padded[torch.arange(n, device=x.device)[:, None, None], rows, columns].permute(0, 3, 1, 2)


def _gather(x, index):
    return x.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, x.shape[1], -1)).view(x.shape)


def best_flip_and_shift(x):
    """Flip, shift and border folded into the indices of one gather."""
    n, _, height, width = x.shape

    def reflected(size):
        moved = torch.arange(size, device=x.device) + _per_sample(x, -(size // 8), size // 8 + 1)
        return size - 1 - (size - 1 - moved.abs()).abs()

    columns = reflected(width)
    columns = torch.where(torch.rand(n, 1, 1, device=x.device) < 0.5, width - 1 - columns, columns)
    return _gather(x, reflected(height).mT * width + columns)


def paired_with(transform):
    def paired(real, fake):
        both = torch.cat([real, fake])
        return torch.cat([both, transform(both)])

    return paired


best_paired_batch = paired_with(best_flip_and_shift)


def _zero_shift_and_cutout(x):
    """Source rows and columns, and the pixels that stay."""
    _, _, height, width = x.shape

    def axis(size):
        position, reach, cut = torch.arange(size, device=x.device), int(size / 8 + 0.5), int(size / 2 + 0.5)
        source = position + _per_sample(x, -reach, reach + 1)
        offset = position - _per_sample(x, 0, size + 1 - cut % 2) + cut // 2
        return source.clamp(0, size - 1), (source >= 0) & (source < size), (offset >= 0) & (offset < cut)

    (rows, inside_y, cut_y), (columns, inside_x, cut_x) = axis(height), axis(width)
    return rows.mT, columns, (inside_y.mT & inside_x & ~(cut_y.mT & cut_x))[:, None]


def usual_diffaugment(x):
    """One pass for each transform."""
    brightness, saturation, contrast = torch.rand(3, len(x), 1, 1, 1, device=x.device, dtype=x.dtype)
    x = x + (brightness - 0.5)
    grey = x.mean(1, keepdim=True)
    x = (x - grey) * (2 * saturation) + grey
    mean = x.mean((1, 2, 3), keepdim=True)
    x = (x - mean) * (contrast + 0.5) + mean
    rows, columns, kept = _zero_shift_and_cutout(x)
    samples = torch.arange(len(x), device=x.device)[:, None, None]
    return x.permute(0, 2, 3, 1)[samples, rows, columns].permute(0, 3, 1, 2) * kept


def best_diffaugment(x):
    """The three colour transforms as one multiply-add, and one gather."""
    brightness, saturation, contrast = torch.rand(3, len(x), 1, 1, 1, device=x.device, dtype=x.dtype)
    saturation, contrast = 2 * saturation, contrast + 0.5
    grey = x.mean(1, keepdim=True)
    constant = grey.mean((2, 3), keepdim=True) * (1 - contrast) + (brightness - 0.5)
    x = torch.addcmul(torch.addcmul(constant, grey, contrast * (1 - saturation)), x, contrast * saturation)
    rows, columns, kept = _zero_shift_and_cutout(x)
    return _gather(x, rows * x.shape[3] + columns) * kept


def usual_l2(a, b):
    return ((a.float() - b.float()) ** 2).mean()


def best_l2(a, b):
    return F.mse_loss(a.float(), b.float())


def best_modulate(normalized, scale, shift):
    return torch.addcmul(shift[..., None, None], normalized, scale[..., None, None])


def best_modulate_rows(normalized, scale, shift):
    return torch.addcmul(shift[:, None], normalized, scale[:, None])


def usual_spectral_norm(layers):
    """What torch's hook computes for each (weight, u, v)."""
    weights = []
    for weight, u, _ in layers:
        matrix = weight.flatten(1)
        with torch.no_grad():
            v = F.normalize(u @ matrix, dim=0)
            u = F.normalize(matrix @ v, dim=0)
        weights.append(weight / (u @ (matrix @ v)))
    return weights


def usual_softmax_mse(logits, target):
    return F.mse_loss(logits.float().softmax(1), target.float().softmax(1))


def usual_softmax_kl(logits, target):
    return F.kl_div(logits.float().log_softmax(1), target.float().softmax(1), reduction="batchmean")


def usual_entropy(logits):
    logits = logits.float()
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


USUAL_SOFTMAX_LOSSES = {"softmax_mse": usual_softmax_mse, "softmax_kl": usual_softmax_kl, "entropy": usual_entropy}


def usual_temporal_ensemble(logits, table, visit_counts, indices, alpha=0.6):
    probabilities, rows, counts = logits.softmax(1), table[indices], visit_counts[indices]
    target = rows / (1 - alpha**counts).clamp(min=1e-6)
    table[indices], visit_counts[indices] = alpha * rows + (1 - alpha) * probabilities.detach(), counts + 1
    return ((probabilities - target) * (counts > 0)).square().mean()


def usual_normalize_add(x, direction, radius):
    rows = direction.flatten(1)
    rows = rows / (rows.abs().amax(1, keepdim=True) + 1e-12)
    perturbation = (radius * F.normalize(rows)).view_as(x)
    return x + perturbation, perturbation


def with_backward(function, *inputs):
    """A call without arguments that runs the function forward and backward."""
    upstream = torch.randn_like(function(*inputs))
    wanted = [x for x in inputs if x.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs), wanted, upstream)


def compute_naive_pseudo_label_loss(logits, target_logits, threshold=0.95):
    confidence, labels = target_logits.softmax(1).max(1)
    mask = (confidence >= threshold).float()
    return (F.cross_entropy(logits, labels, reduction="none") * mask).mean(), mask.mean()
