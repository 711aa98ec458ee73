// Fills each kernel's parameter struct from its Python arguments. pyccr/backends/interface.py has the signatures.
// The CUDA extension, built with PYCCR_CUDA, leaves out the ops whose GPU kernels are in Triton.
#include <pybind11/stl.h>

#include <tuple>

#include "l2_consistency.h"
#include "modulate.h"
#include "normalize_add.h"
#include "paired_batch.h"
#include "pseudo_label_loss.h"
#include "rand_augment.h"
#include "softmax_losses.h"
#include "spectral_norm.h"
#include "temporal_ensemble.h"
#include "tensor_caster.h"

namespace py = pybind11;

namespace pyccr {

void check_device();  // in cuda/runtime.cu

namespace {

using std::tuple;
using Integers = std::vector<int64_t>;
using Weights = std::vector<double>;

// Exports `kernel` with `thread_count` and `stream` as its last arguments. It runs without the GIL.
template <class... Args>
void define_kernel(py::module_& module, const char* name, void (*kernel)(LaunchOptions, Args...)) {
  module.def(
      name,
      [kernel](Args... args, int thread_count, uintptr_t stream) {
        kernel({thread_count, reinterpret_cast<void*>(stream)}, args...);
      },
      py::call_guard<py::gil_scoped_release>());
}

// The fields of BatchLayout and Transform in pyccr/reference/paired_batch.py.
using LayoutFields = tuple<Integers, Integers, Integers, Integers, int64_t, int64_t>;
using TransformFields = tuple<int, int, int, int, int, float, float, float, float, float, float>;

PairedBatchParams make_paired_batch_params(const Tensors& sources, const Tensor& batch, const Tensor& output,
                                           const Tensor& draw, const OptionalTensor& partial_sums,
                                           const LayoutFields& layout, const TransformFields& transform) {
  const auto& [sample_counts, plain_rows, transformed_rows, draw_rows, row_step, row_count] = layout;
  const auto& [border, shift_y, shift_x, cutout_height, cutout_width, flip, brightness, saturation, contrast, noise,
               probability] = transform;
  if (sources.size() > PairedBatchParams::kMaxSources) throw py::value_error("a paired batch takes at most 8 sources");
  PairedBatchParams params{};
  params.channel_count = static_cast<int>(batch.size[1]);
  params.height = static_cast<int>(batch.size[2]);
  params.width = static_cast<int>(batch.size[3]);
  params.is_channels_last = params.channel_count > 1 && output.stride[1] == 1;
  params.dtype = batch.dtype;
  params.batch_data = batch.data;
  params.row_count = row_count;
  params.transform = {static_cast<Border>(border),
                      shift_y,
                      shift_x,
                      cutout_height,
                      cutout_width,
                      flip,
                      brightness,
                      saturation,
                      contrast,
                      noise,
                      probability};
  params.partial_sums = static_cast<float*>(get_data_or_null(partial_sums));
  params.max_part_count = partial_sums ? static_cast<int>(partial_sums->size[1]) : 1;
  for (size_t k = 0; k < sources.size(); ++k) {
    if (sample_counts[k] == 0) continue;
    params.sources[params.source_count++] = {
        ImageBatch::from_rows(sources[k], 0, 1), ImageBatch::from_rows(batch, plain_rows[k], row_step),
        ImageBatch::from_rows(batch, transformed_rows[k], row_step),
        draw_rows[k] < 0 ? nullptr : draw.data_as<const float>() + draw_rows[k] * kDrawWidth, sample_counts[k]};
    params.sample_count += sample_counts[k];
  }
  return params;
}

void bind_paired_batch(py::module_& module) {
  define_kernel(
      module, "paired_batch",
      +[](LaunchOptions options, const tuple<Tensors, Tensor>& inputs, const tuple<Tensor, OptionalTensor>& outputs,
          const LayoutFields& layout, const TransformFields& transform) {
        const auto& [sources, draw] = inputs;
        const auto& [batch, partial_sums] = outputs;
        const auto params = make_paired_batch_params(sources, batch, batch, draw, partial_sums, layout, transform);
        if (params.sample_count > 0) paired_batch(params, options);
      });
  define_kernel(
      module, "paired_batch_adjoint",
      +[](LaunchOptions options, const tuple<Tensor, Tensor>& inputs, const tuple<Tensors, OptionalTensor>& outputs,
          const LayoutFields& layout, const TransformFields& transform) {
        const auto& [batch, draw] = inputs;
        const auto& [sources, partial_sums] = outputs;
        auto params = make_paired_batch_params(sources, batch, sources[0], draw, partial_sums, layout, transform);
        params.transform.brightness = params.transform.noise =
            0;  // they only add, so they have no part in a derivative
        if (params.sample_count > 0) paired_batch_adjoint(params, options);
      });
}

void bind_rand_augment(py::module_& module) {
  define_kernel(
      module, "rand_augment",
      +[](LaunchOptions options, const tuple<Tensor, Tensor>& inputs,
          const tuple<Tensor, OptionalTensor, OptionalTensor>& outputs, int cutout_height, int cutout_width) {
        const auto& [images, draw] = inputs;
        const auto& [output, intermediate, workspace] = outputs;
        RandAugmentParams params{images.data, output.data, draw.data_as<const float>(), output.size[0]};
        params.channel_count = static_cast<int>(output.size[1]);
        params.height = static_cast<int>(output.size[2]);
        params.width = static_cast<int>(output.size[3]);
        params.is_channels_last = params.channel_count > 1 && output.stride[1] == 1;
        params.dtype = output.dtype;
        params.op_count = static_cast<int>(draw.size[1] / 2 - 1);
        params.cutout_height = cutout_height;
        params.cutout_width = cutout_width;
        params.intermediate = get_data_or_null(intermediate);
        params.workspace = get_data_or_null(workspace);
        params.workspace_bytes = workspace ? workspace->numel * get_element_size(workspace->dtype) : 0;
        if (params.sample_count > 0) rand_augment(params, options);
      });
}

void bind_modulate(py::module_& module) {
  define_kernel(
      module, "modulate",
      +[](LaunchOptions options, const tuple<Tensors, Tensors, Tensors>& inputs, const Tensors& outputs) {
        const auto& [weights, scales, shifts] = inputs;
        std::vector<ModulateLayer> layers;
        for (size_t k = 0; k < weights.size(); ++k) {
          if (scales[k].numel == 0) continue;
          ModulateLayer& layer = layers.emplace_back(ModulateLayer::from_tensors(weights[k], scales[k]));
          layer.shift = shifts[k].data;
          layer.output = outputs[k].data;
        }
        modulate(layers, options);
      });
  define_kernel(
      module, "modulate_backward",
      +[](LaunchOptions options, const tuple<Tensors, Tensors, Tensors>& inputs,
          const tuple<OptionalTensors, Tensors, Tensors>& outputs) {
        const auto& [weights, scales, grad_outputs] = inputs;
        const auto& [grad_weights, grad_scales, grad_shifts] = outputs;
        std::vector<ModulateLayer> layers;
        for (size_t k = 0; k < weights.size(); ++k) {
          if (scales[k].numel == 0) continue;
          ModulateLayer& layer = layers.emplace_back(ModulateLayer::from_tensors(weights[k], scales[k]));
          layer.grad_output = grad_outputs[k].data;
          layer.output = get_data_or_null(grad_weights[k]);
          layer.grad_scale = grad_scales[k].data;
          layer.grad_shift = grad_shifts[k].data;
        }
        modulate_backward(layers, options);
      });
}

void bind_spectral_norm(py::module_& module) {
  define_kernel(
      module, "spectral_norm",
      +[](LaunchOptions options, const tuple<Tensors, Tensors, Tensors>& inputs,
          const tuple<Tensors, Tensor, Tensor>& outputs, int iteration_count, bool u_first, float eps) {
        const auto& [weights, u_vectors, v_vectors] = inputs;
        const auto& [normalized_weights, state, workspace] = outputs;
        float *next_state = state.data_as<float>(), *next_workspace = workspace.data_as<float>();
        std::vector<SpectralNormLayer> layers;
        for (size_t k = 0; k < weights.size(); ++k) {
          SpectralNormLayer& layer = layers.emplace_back(
              SpectralNormLayer::from_tensors(weights[k], normalized_weights[k], next_state, next_workspace));
          layer.initial_u = u_vectors[k].data;
          layer.initial_v = v_vectors[k].data;
          layer.u_dtype = u_vectors[k].dtype;
          layer.v_dtype = v_vectors[k].dtype;
          next_state += layer.get_state_size();
          next_workspace += layer.get_workspace_size();
        }
        spectral_norm(layers, {iteration_count, u_first, eps}, options);
      });
  define_kernel(
      module, "spectral_norm_backward",
      +[](LaunchOptions options, const tuple<Tensors, Tensors, Tensor>& inputs, const tuple<Tensors, Tensor>& outputs,
          const Integers& state_offsets) {
        const auto& [weights, grad_outputs, state] = inputs;
        const auto& [grad_weights, workspace] = outputs;
        float* next_workspace = workspace.data_as<float>();
        std::vector<SpectralNormLayer> layers;
        for (size_t k = 0; k < weights.size(); ++k) {
          SpectralNormLayer& layer = layers.emplace_back(SpectralNormLayer::from_tensors(
              weights[k], grad_weights[k], state.data_as<float>() + state_offsets[k], next_workspace));
          layer.grad_output = grad_outputs[k].data;
          next_workspace += layer.get_workspace_size();
        }
        spectral_norm_backward(layers, options);
      });
}

#ifndef PYCCR_CUDA
void bind_l2_consistency(py::module_& module) {
  define_kernel(
      module, "l2_consistency",
      +[](LaunchOptions options, const tuple<Tensors, Tensors>& inputs, const tuple<Tensor, OptionalTensor>& outputs,
          const Weights& weights) {
        const auto& [a_tensors, b_tensors] = inputs;
        const auto& [total, means] = outputs;
        l2_consistency({a_tensors, b_tensors, weights}, total.data_as<float>(),
                       static_cast<float*>(get_data_or_null(means)), options);
      });
  define_kernel(
      module, "l2_consistency_backward",
      +[](LaunchOptions options, const tuple<Tensors, Tensors, Tensor>& inputs,
          const tuple<OptionalTensors, OptionalTensors>& outputs, const Weights& weights) {
        const auto& [a_tensors, b_tensors, grad_total] = inputs;
        const auto& [a_gradients, b_gradients] = outputs;
        l2_consistency_backward({a_tensors, b_tensors, weights}, *grad_total.data_as<const float>(), a_gradients,
                                b_gradients, options);
      });
}

void bind_softmax_losses(py::module_& module) {
  define_kernel(
      module, "softmax_losses",
      +[](LaunchOptions options, const tuple<Tensor, OptionalTensor>& inputs,
          const tuple<Tensor, OptionalTensor>& outputs, int loss_kind, int64_t term_count) {
        const auto& [logits, target] = inputs;
        const auto& [loss, statistics] = outputs;  // the CPU backward recomputes the statistics
        softmax_losses({logits, target, static_cast<LossKind>(loss_kind), term_count}, loss.data_as<float>(), options);
      });
  define_kernel(
      module, "softmax_losses_backward",
      +[](LaunchOptions options, const tuple<Tensor, OptionalTensor, OptionalTensor, Tensor>& inputs,
          const tuple<OptionalTensor, OptionalTensor>& outputs, int loss_kind, int64_t term_count) {
        const auto& [logits, target, statistics, grad_loss] = inputs;
        const auto& [grad_logits, grad_target] = outputs;
        softmax_losses_backward({logits, target, static_cast<LossKind>(loss_kind), term_count},
                                *grad_loss.data_as<const float>(), grad_logits, grad_target, options);
      });
}

void bind_pseudo_label_loss(py::module_& module) {
  define_kernel(
      module, "pseudo_label_loss",
      +[](LaunchOptions options, const tuple<Tensor, Tensor, OptionalTensor>& inputs,
          const tuple<Tensor, Tensor, Tensor, Tensor>& outputs, float threshold, float temperature) {
        const auto& [logits, target, weights] = inputs;
        const auto& [loss, mask, mask_rate, labels] = outputs;
        pseudo_label_loss(
            {logits, target, static_cast<float*>(get_data_or_null(weights)), labels.data_as<float>(), temperature},
            threshold, {loss.data_as<float>(), mask.data_as<uint8_t>(), mask_rate.data_as<float>()}, options);
      });
  define_kernel(
      module, "pseudo_label_loss_backward",
      +[](LaunchOptions options, const tuple<Tensor, Tensor, OptionalTensor, Tensor, Tensor>& inputs,
          const tuple<Tensor>& outputs, float temperature) {
        const auto& [logits, target, weights, labels, grad_loss] = inputs;
        pseudo_label_loss_backward(
            {logits, target, static_cast<float*>(get_data_or_null(weights)), labels.data_as<float>(), temperature},
            *grad_loss.data_as<const float>(), std::get<0>(outputs), options);
      });
}

void bind_temporal_ensemble(py::module_& module) {
  define_kernel(
      module, "temporal_ensemble",
      +[](LaunchOptions options, const tuple<Tensor, Tensor, Tensor>& inputs, const tuple<Tensor>& outputs,
          double alpha) {
        const auto& [ensemble, logits, indices] = inputs;
        const auto& [previous_rows] = outputs;
        temporal_ensemble({ensemble, logits, indices, previous_rows, alpha}, options);
      });
}

void bind_normalize_add(py::module_& module) {
  define_kernel(
      module, "normalize_add",
      +[](LaunchOptions options, const tuple<Tensor, Tensor, OptionalTensor>& inputs,
          const tuple<Tensor, Tensor>& outputs, double radius) {
        const auto& [x, direction, radius_factor] = inputs;
        const auto& [perturbed, perturbation] = outputs;
        if (radius_factor) radius *= *radius_factor->data_as<const float>();
        if (x.numel > 0) normalize_add({x, direction, perturbed, perturbation, static_cast<float>(radius)}, options);
      });
}
#endif

}  // namespace
}  // namespace pyccr

PYBIND11_MODULE(pyccr_kernels, module) {
  using namespace pyccr;
  load_exchange_api();
  bind_paired_batch(module);
  bind_rand_augment(module);
  bind_modulate(module);
  bind_spectral_norm(module);
#ifdef PYCCR_CUDA
  module.def("check_device", check_device);
#else
  bind_l2_consistency(module);
  bind_softmax_losses(module);
  bind_pseudo_label_loss(module);
  bind_temporal_ensemble(module);
  bind_normalize_add(module);
#endif
}
