// Many layers in one launch: their table is passed in the kernel's arguments, and each block looks up its own.
#pragma once

#include "cuda/runtime.cuh"

namespace pyccr {

struct NoSettings {};

template <class Layer, class Settings = NoSettings>
struct LayerTable {
  static constexpr int kCapacity = 4032 / (sizeof(Layer) + sizeof(unsigned));

  Layer layers[kCapacity];
  unsigned first_blocks[kCapacity];
  int layer_count;
  Settings settings;

  // Turns `block` from an index in the grid into one among the returned layer's blocks.
  PYCCR_DEVICE const Layer& find_layer(unsigned& block) const {
    int low = 0;
    for (int high = layer_count; high - low > 1;) {
      const int middle = (low + high) >> 1;
      block < first_blocks[middle] ? high = middle : low = middle;
    }
    block -= first_blocks[low];
    return layers[low];
  }
};

// Gives each layer the blocks of get_shape(layer), in as few launches as the table allows.
template <class Layer, class Settings, class GetShape>
void launch_for_layers(void (*kernel)(LayerTable<Layer, Settings>), const std::vector<Layer>& layers,
                       LaunchOptions options, GetShape get_shape, Settings settings = {}) {
  using Table = LayerTable<Layer, Settings>;
  for (size_t first = 0; first < layers.size(); first += Table::kCapacity) {
    Table table{{}, {}, static_cast<int>(min_value<size_t>(Table::kCapacity, layers.size() - first)), settings};
    LaunchShape total{};
    for (int k = 0; k < table.layer_count; ++k) {
      table.layers[k] = layers[first + k];
      table.first_blocks[k] = static_cast<unsigned>(total.block_count);
      const LaunchShape shape = get_shape(table.layers[k]);
      total = {total.block_count + shape.block_count, shape.block_size,
               max_value(total.shared_bytes, shape.shared_bytes)};
    }
    launch_kernel(kernel, total, options, table);
  }
}

}  // namespace pyccr
