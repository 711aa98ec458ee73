"""Replaces torch's spectral norms with one op for all layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.hooks import RemovableHandle

from pyccr import ops
from pyccr._utils.write_through import WriteThroughTensor
from pyccr.checks import FLOAT_DTYPES, is_sharded
from pyccr.computed_weights import (
    ComputedWeight,
    StatefulWeight,
    get_computed_weights,
    is_in_backward,
    is_in_step,
    needs_update,
    register_computed_weight,
    remove_computed_weight,
    set_batched_computation,
    will_precompute,
    write_updates,
)
from pyccr.dynamic_subclass import add_extension, get_original_class, remove_extension

_NORMALIZED = "normalized"  # the computed weight of a ParametrizationList
_PARAMETRIZATION_VECTORS = ("_u", "_v")


def fuse_spectral_norm[Net: nn.Module](net: Net) -> Net:
    """Make each forward of `net` compute all of its spectral norms in one op.

    Parameters and `state_dict` keys do not change, and only the layers that a forward runs advance their u and v.

    Args:
        net: A network with torch's spectral-norm hooks or parametrizations. It is modified in place.

    Returns:
        `net`.

    Example:
        >>> D = pyccr.fuse_spectral_norm(nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 1))))
    """
    _check_module(net)
    if any(map(is_sharded, net.modules())):
        raise ValueError("net is sharded by FSDP, which gathers its weights layer by layer; keep torch's spectral norm")
    for module in net.modules():
        fuse_layer(module)
    if not any(map(get_fused_norms, net.modules())):
        raise ValueError(
            f"{type(net).__name__} has no layer with torch.nn.utils.spectral_norm or "
            "torch.nn.utils.parametrizations.spectral_norm that can be fused"
        )
    set_batched_computation(net)
    return net


def unfuse_spectral_norm[Net: nn.Module](net: Net) -> Net:
    """Undo `fuse_spectral_norm`: restore torch's hooks and parametrizations, with the current u and v.

    Args:
        net: Any network. It is modified in place, and layers that are not fused stay as they are.

    Returns:
        `net`.

    Example:
        >>> torch.save(pyccr.unfuse_spectral_norm(D), "discriminator.pt")  # loads without pyccr
    """
    _check_module(net)
    for module in net.modules():
        unfuse_layer(module)
    for module in net.modules():
        if not any(map(get_computed_weights, module.modules())):
            set_batched_computation(module, False)
    return net


def _check_module(net: object) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an nn.Module, got {type(net).__name__}")


class _FusedNorm(ComputedWeight):
    """One tensor's spectral norm. The weight, u and v stay where torch stores them, so their keys do not change."""

    stage = 1  # the unnormalized weight may be a modulated one
    cacheable_within_step = True
    source_name: str  # the module's attribute that holds the unnormalized weight
    vector_names: tuple[str, str]
    # A parametrization is the first child of its list, and has u, v, the mode and the settings. It updates u first.
    is_parametrization: bool

    def get_inputs(self, module: Any) -> tuple[object, ...]:
        owner, name = module._modules["0"] if self.is_parametrization else module, self.source_name
        buffers, (u_name, v_name) = owner._buffers, self.vector_names
        if name in module._computed_weights:
            source = module._computed_weights[name].get_inputs(module)
            return owner.training, buffers.get(u_name), buffers.get(v_name), *source
        return owner.training, buffers.get(u_name), buffers.get(v_name), _get_stored_tensor(module, name)

    @staticmethod
    def compute(layers: Sequence[tuple[nn.Module, Any]]) -> Sequence[Tensor | StatefulWeight]:
        # Nothing advances when a backward replays a checkpoint. Outside a step, a hook advances when it is called.
        may_advance = not is_in_backward()
        return _normalize(layers, may_advance and is_in_step(), may_advance)


def _get_stored_tensor(module: nn.Module, name: str) -> Any:
    """Pruning and DataParallel store a weight as a plain attribute."""
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else vars(module).get(name)


def _get_tensor(module: nn.Module, name: str) -> Tensor:
    """Like getattr, but faster."""
    return getattr(module, name) if hasattr(type(module), name) else _get_stored_tensor(module, name)


class FusedSpectralNorm(_FusedNorm, SpectralNorm):
    """Replaces torch's hook. It is a subclass of it, so that `nn.utils.remove_spectral_norm` finds it.

    Until a layer has run, torch's `.weight` shares memory with `weight_orig`, and initializers rely on that.
    """

    is_parametrization = False

    def __init__(self, hook: SpectralNorm, has_run: bool) -> None:
        super().__init__(hook.name, hook.n_power_iterations, hook.dim, hook.eps)
        self.source_name, self.vector_names = f"{hook.name}_orig", (f"{hook.name}_u", f"{hook.name}_v")
        self.has_run, self.was_loaded = has_run, False
        self.load_hook: RemovableHandle | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "iterations" in state:  # release 0.1.0
            hook = SpectralNorm(state["name"], state["iterations"], state["dim"], state["eps"])
            state = vars(FusedSpectralNorm(hook, has_run=True))
        vars(self).update(state)

    def create_torch_hook(self) -> SpectralNorm:
        return SpectralNorm(self.name, self.n_power_iterations, self.dim, self.eps)

    def get_value(self, module: nn.Module, name: str) -> Tensor:
        if torch.compiler.is_compiling() or self.has_run:
            return super().get_value(module, name)
        self.has_run = is_in_step()
        parameter = self._get_initializable_weight(module)
        if parameter is None:
            return super().get_value(module, name)
        if not self.was_loaded:
            return parameter.data
        # After a load the caller may want either the trained layer's weight, or to initialize the layer again.
        weight = super().get_value(module, name)
        return WriteThroughTensor.wrap(weight, parameter.data, lambda: setattr(self, "was_loaded", False))

    def set_value(self, module: nn.Module, name: str, value: object) -> None:
        """Do nothing: torch's hook overwrites an assigned tensor before the layer uses it."""

    def _get_initializable_weight(self, module: nn.Module) -> Tensor | None:
        is_initializable = not self.has_run and self.source_name not in get_computed_weights(module)
        return module._parameters.get(self.source_name) if is_initializable else None

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        """Advance u and v of a layer that is called outside its network's forward, or in compiled code."""
        self.has_run = True
        if module.training and not (is_in_step() or is_in_backward() or will_precompute(module)):
            with torch.no_grad():
                write_updates(_normalize([(module, self)], True, True))

    def remove(self, module: nn.Module) -> None:
        self.uninstall(module)
        super().remove(module)

    def uninstall(self, module: nn.Module) -> None:
        """Leave the attribute as torch's hook would have. The caller replaces or deletes the hook itself."""
        parameter = self._get_initializable_weight(module)
        with torch.no_grad():
            weight = self.compute_weight(module, do_power_iteration=False) if parameter is None else parameter.data
        remove_computed_weight(module, self.name)
        setattr(module, self.name, weight)
        if self.load_hook is not None:
            self.load_hook.remove()


def _mark_loaded(module: nn.Module, incompatible_keys: object) -> None:
    for norm in get_computed_weights(module).values():
        if isinstance(norm, FusedSpectralNorm):
            norm.was_loaded = True


class _FusedParametrization(_FusedNorm):
    """Replaces the first entry of a ParametrizationList. The layer keeps torch's class and property."""

    source_name, vector_names, is_parametrization = "original", _PARAMETRIZATION_VECTORS, True


def _create_parametrization_forward(base: type) -> dict[str, Any]:
    def forward(parametrizations: Any) -> Tensor:
        weight = parametrizations._computed_weights[_NORMALIZED].get_value(parametrizations, _NORMALIZED)
        for index in range(1, len(parametrizations._modules)):  # registered after fusing
            weight = parametrizations[index](weight)
        return weight

    return {"forward": forward, "__call__": forward}  # nn.Module's call would cost as much as the lookup


def _normalize(layers: Sequence[tuple[Any, Any]], advance_hooks: bool, advance_parametrizations: bool) -> list[Any]:
    """Return each layer's weight, as a StatefulWeight if its u and v advance. Layers of equal settings share an op."""
    is_compiling = torch.compiler.is_compiling()
    get_tensor = getattr if is_compiling else _get_tensor
    groups: dict[Any, list[tuple[int, int, Tensor | None, tuple[Tensor, Tensor, Tensor]]]] = {}
    for index, (module, norm) in enumerate(layers):
        if norm.is_parametrization:
            owner = settings = module._modules["0"]
            advances = advance_parametrizations and owner.training
        else:
            owner, settings, advances = module, norm, advance_hooks and module.training
        weight, (u_name, v_name), dim = get_tensor(module, norm.source_name), norm.vector_names, settings.dim
        tensors = weight.movedim(dim, 0) if dim else weight, get_tensor(owner, u_name), get_tensor(owner, v_name)
        stored = None
        if advances and not is_compiling:
            stored = _get_stored_tensor(module, norm.source_name)
            advances = needs_update(tensors[1], stored)
        key = settings.n_power_iterations if advances else 0, norm.is_parametrization, settings.eps, weight.device
        groups.setdefault(key, []).append((index, dim, stored, tensors))
    results: list[Any] = [None] * len(layers)
    for (iteration_count, u_first, eps, _), members in groups.items():
        weights, vectors = ops.spectral_norm([member[3] for member in members], iteration_count, u_first, eps)
        for (index, dim, stored, tensors), weight, u, v in zip(members, weights, vectors[::2], vectors[1::2]):
            result = weight.movedim(0, dim).contiguous() if dim else weight
            results[index] = StatefulWeight(result, tensors[1:], (u, v), stored) if iteration_count else result
    return results


def _is_supported(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.dtype in FLOAT_DTYPES


def fuse_layer(module: nn.Module) -> None:
    """Fuse the spectral norms of `module` itself: a layer with torch's hooks, or a ParametrizationList."""
    for key, hook in module._forward_pre_hooks.items():
        if type(hook) is SpectralNorm and _is_supported(getattr(module, f"{hook.name}_orig")):
            last_weight = vars(module).pop(hook.name, None)  # torch's hook leaves its result on the layer
            has_run = last_weight is not None and not last_weight.is_leaf
            norm = module._forward_pre_hooks[key] = FusedSpectralNorm(hook, has_run)
            norm.load_hook = module.register_load_state_dict_post_hook(_mark_loaded)
            register_computed_weight(module, hook.name, norm)
    is_spectral_norm = isinstance(module, ParametrizationList) and get_original_class(module[0]) is _SpectralNorm
    if is_spectral_norm and _is_supported(module.original):  # type: ignore[arg-type]
        register_computed_weight(module, _NORMALIZED, _FusedParametrization())
        add_extension(module, _create_parametrization_forward)


def unfuse_layer(module: nn.Module) -> None:
    """Undo `fuse_layer`."""
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, FusedSpectralNorm):
            hook.uninstall(module)
            module._forward_pre_hooks[key] = hook.create_torch_hook()
    if isinstance(get_computed_weights(module).get(_NORMALIZED), _FusedParametrization):
        remove_extension(module, _create_parametrization_forward)
        remove_computed_weight(module, _NORMALIZED)


def get_fused_norms(module: nn.Module) -> list[_FusedNorm]:
    return [norm for norm in get_computed_weights(module).values() if isinstance(norm, _FusedNorm)]


def get_spectral_norm_hooks(module: nn.Module) -> list[SpectralNorm]:
    """Return the module's spectral-norm hooks, fused or not."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]


def get_vector_names(module: nn.Module) -> list[str]:
    """Return the names of the module's own buffers that are a spectral norm's u or v."""
    if isinstance(module, _SpectralNorm):
        return [name for name in _PARAMETRIZATION_VECTORS if name in module._buffers]
    return [f"{hook.name}_{vector}" for hook in get_spectral_norm_hooks(module) for vector in "uv"]


def get_power_iteration_vectors(modules: Sequence[nn.Module], with_fused: bool = True) -> list[Tensor]:
    """Return u and v of each spectral norm that a call advances."""
    vectors: list[Any] = []
    for module in modules:
        if ParametrizationList in type(module).__mro__:  # isinstance is slow for classes with an abstract base
            is_skipped = not with_fused and bool(get_fused_norms(module))
            for norm in list(module._modules.values())[int(is_skipped) :]:
                if isinstance(norm, _SpectralNorm) and norm.training:
                    vectors += [getattr(norm, name) for name in get_vector_names(norm)]
        elif module.training and module._forward_pre_hooks:
            for hook in get_spectral_norm_hooks(module):
                if with_fused or not isinstance(hook, FusedSpectralNorm):
                    vectors += getattr(module, f"{hook.name}_u"), getattr(module, f"{hook.name}_v")
    return vectors
