// Each task loads a stripe of rows. The prediction's softmax is skipped for a group without a confident row.
#include "pseudo_label_loss.h"

#include "cpu/softmax.h"

namespace pyccr {
namespace {

PYCCR_INLINE Vec find_max_lane(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return max_lanes(a, b); });
}

// A group of rows with its offset among the per-row arrays. Along the lanes, every lane has the one row's value.
struct IndexedGroup : RowGroup {
  int64_t first_row;

  PYCCR_INLINE Vec load_row_values(const float* values, float padding) const {
    if (is_along_lanes) return broadcast(values[first_row]);
    if (count == kLanes) return load(values, VectorIndex{first_row});
    Vec result = broadcast(padding);
    for (int lane = 0; lane < count; ++lane) result[lane] = values[first_row + lane];
    return result;
  }

  // The class of each lane of vector v.
  PYCCR_INLINE Vec get_classes(int64_t v) const {
    if (!is_along_lanes) return broadcast(static_cast<int32_t>(v));
    const int32_t first_class = std::min(v * kLanes, class_count - kLanes);
    return __builtin_convertvector(get_lane_indices() + first_class, Vec);
  }

  PYCCR_INLINE bool has_label(Vec labels) const { return find_max_lane(labels)[0] >= 0; }

  // Each row's first class whose logit is `row_max`.
  PYCCR_INLINE Vec find_label(const Softmax& p) const {
    Vec negated_labels = broadcast(-kInfinity);
    for (int64_t v = 0, end = count_vectors(); v < end; ++v) {
      negated_labels = max_lanes(negated_labels, p.logits[v] == p.row_max ? -get_classes(v) : -kInfinity);
    }
    return -(is_along_lanes ? find_max_lane(negated_labels) : negated_labels);
  }
};

PYCCR_INLINE void sharpen(Softmax& p, const RowGroup& rows, float temperature) {
  p.total = rows.sum_terms([&, factor = 1 / temperature](int64_t v) {
    return p.weights[v] = compute_exp_of_negative((p.logits[v] - p.row_max) * factor);
  });
  p.scale = 1 / p.total;
}

// Calls body(task, stripe, group, the logits' memory, the target's, and memory for two groups' weights).
template <class Body>
void for_each_row_group(const RowTasks& tasks, const Tensor* target, const Tensor* gradient, LaunchOptions options,
                        Body body) {
  parallel_for(tasks.count, select_thread_count(options, 4 * tasks.logits.numel), [&](int64_t task) {
    static thread_local ScratchBuffer scratch;
    const RowStripe stripe = tasks.get_stripe(task);
    Vec* const q_memory = scratch.reserve<Vec>(2 * stripe.count_vectors() + 2 * stripe.first.count_vectors());
    Vec *const p_memory = q_memory + stripe.count_vectors(), *const weights = p_memory + stripe.count_vectors();
    stripe.transfer_rows<true>(tasks.logits, q_memory);
    if (target) stripe.transfer_rows<true>(*target, p_memory);
    stripe.for_each_group([&](const RowGroup& group, int64_t offset) {
      const IndexedGroup rows{group, group.sample * stripe.spatial_size + group.spatial_index};
      body(task, stripe, rows, q_memory + offset, p_memory + offset, weights);
    });
    if (gradient) stripe.transfer_rows<false>(*gradient, q_memory);
  });
}

}  // namespace

void pseudo_label_loss(const PseudoLabelParams& params, float threshold, const PseudoLabelOutputs& outputs,
                       LaunchOptions options) {
  const RowTasks tasks{params.logits};
  struct alignas(64) Sums {  // a cache line each, so that threads share none
    double loss = 0;
    int64_t confident_count = 0;
  };
  std::vector<Sums> sums(tasks.count);
  const auto add_group = [&](int64_t task, const RowStripe& stripe, const IndexedGroup& rows, Vec* q_memory,
                             Vec* p_memory, Vec* weights) {
    Softmax p(rows, params.target, p_memory, weights);
    p.compute_weights(rows, true, rows.make_prefetcher(params.target, stripe.count));
    Vec labels = p.scale >= threshold ? Vec{} : -1, losses{};
    if (rows.has_label(labels)) {
      Softmax q(rows, params.logits, q_memory, weights + rows.count_vectors());
      q.compute_weights(rows, true, rows.make_prefetcher(params.logits, stripe.count));
      if (params.temperature > 0) {
        sharpen(p, rows, params.temperature);
        losses = -rows.sum_terms(
            [&](int64_t v) { return p.weights[v] == 0 ? 0 : p.get_probability(v) * (q.logits[v] - q.row_max); });
      } else if (labels = labels < 0 ? labels : rows.find_label(p); rows.is_along_lanes) {
        const int64_t label = labels[0], v = label / kLanes;
        losses = q.row_max - q.logits[v][label - static_cast<int64_t>(rows.get_classes(v)[0])];
      } else {
        for (int64_t v = 0; v < rows.class_count; ++v) losses = labels == rows.get_classes(v) ? q.logits[v] : losses;
        losses = q.row_max - losses;
      }
      losses += compute_log(q.total);
      losses = labels < 0 ? 0 : params.weights ? losses * rows.load_row_values(params.weights, 0) : losses;
    }
    Sums group_sums;
    for (int lane = 0; lane < rows.count; ++lane) {
      params.labels[rows.first_row + lane] = labels[lane];
      group_sums.confident_count += outputs.mask[rows.first_row + lane] = labels[lane] >= 0;
      group_sums.loss += losses[lane];
    }
    sums[task].loss += group_sums.loss;
    sums[task].confident_count += group_sums.confident_count;
  };
  for_each_row_group(tasks, &params.target, nullptr, options, add_group);
  double loss = 0, confident_count = 0;
  for (const Sums& task_sums : sums) {
    loss += task_sums.loss;
    confident_count += task_sums.confident_count;
  }
  *outputs.loss = loss / std::max<int64_t>(tasks.row_count, 1);
  *outputs.mask_rate = confident_count / std::max<int64_t>(tasks.row_count, 1);
}

void pseudo_label_loss_backward(const PseudoLabelParams& params, float grad_loss, const Tensor& grad_logits,
                                LaunchOptions options) {
  const RowTasks tasks{params.logits};
  const bool is_soft = params.temperature > 0;
  const float factor = grad_loss / std::max<double>(tasks.row_count, 1);
  advise_huge_pages(grad_logits);
  const auto store_group = [&](int64_t, const RowStripe& stripe, const IndexedGroup& rows, Vec* q_memory, Vec* p_memory,
                               Vec* weights) {
    const VectorWriter gradient = rows.make_writer(&grad_logits, q_memory);
    const Vec labels = rows.load_row_values(params.labels, -1);
    if (!rows.has_label(labels)) return rows.for_each_last_first([&](int64_t v) { gradient.store_vector(v, Vec{}); });
    const Vec gain = params.weights ? rows.load_row_values(params.weights, 0) * factor : broadcast(factor);
    Softmax q(rows, params.logits, q_memory, weights);
    q.compute_weights(rows, true, rows.make_prefetcher(params.logits, stripe.count));
    const auto store_gradient = [&](auto get_target) {
      rows.for_each_last_first([&](int64_t v) {
        gradient.store_vector(v, labels < 0 ? 0 : (q.weights[v] * q.scale - get_target(v)) * gain);
      });
    };
    if (!is_soft) return store_gradient([&](int64_t v) { return rows.get_classes(v) == labels ? broadcast(1) : 0; });
    Softmax p(rows, params.target, p_memory, weights + rows.count_vectors());
    sharpen(p, rows, params.temperature);
    store_gradient([&](int64_t v) { return p.get_probability(v); });
  };
  for_each_row_group(tasks, is_soft ? &params.target : nullptr, &grad_logits, options, store_group);
}

}  // namespace pyccr
