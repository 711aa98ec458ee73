// Selects each layer's kernel. The layers that share a kernel share a launch.
#include "modulate.h"

#include <algorithm>

#include "cuda/modulate_long.cuh"
#include "cuda/modulate_short.cuh"

namespace pyccr {
namespace {

using Launcher = void (*)(const std::vector<ModulateLayer>&, LaunchOptions);

template <bool kIsBackward, class T>
Launcher select_launcher(const ModulateLayer& layer) {
  if (layer.window_size == 9) return short_windows::launch_layers<kIsBackward, T, 9>;
  if (layer.window_size == 16) return short_windows::launch_layers<kIsBackward, T, 16>;
  if (layer.window_size == 25) return short_windows::launch_layers<kIsBackward, T, 25>;
  if (layer.window_size <= short_windows::kMaxWindowSize) return short_windows::launch_layers<kIsBackward, T, 0>;
  if (long_windows::can_use_vectors<T>(layer)) return long_windows::launch_layers<kIsBackward, T, kVectorWidth<T>>;
  return long_windows::launch_layers<kIsBackward, T, 1>;
}

template <bool kIsBackward>
void launch_all_layers(const std::vector<ModulateLayer>& layers, LaunchOptions options) {
  std::vector<std::pair<Launcher, std::vector<ModulateLayer>>> launches;
  for (const ModulateLayer& layer : layers) {
    Launcher launcher = nullptr;
    dispatch_float_type(layer.dtype,
                        [&](auto type) { launcher = select_launcher<kIsBackward, decltype(type)>(layer); });
    auto launch =
        std::find_if(launches.begin(), launches.end(), [=](const auto& entry) { return entry.first == launcher; });
    if (launch == launches.end()) launch = launches.insert(launch, {launcher, {}});
    launch->second.push_back(layer);
  }
  for (const auto& [launcher, grouped_layers] : launches) launcher(grouped_layers, options);
}

}  // namespace

void modulate(const std::vector<ModulateLayer>& layers, LaunchOptions options) {
  launch_all_layers<false>(layers, options);
}

void modulate_backward(const std::vector<ModulateLayer>& layers, LaunchOptions options) {
  launch_all_layers<true>(layers, options);
}

}  // namespace pyccr
